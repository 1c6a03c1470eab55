"""One experiment's results as plain data, free of texts."""

from dataclasses import dataclass, field
from typing import Any

from embedding_repair.core.metrics import Scorer
from embedding_repair.core.task.base import Task
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.tasks import restore_task

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Experiment:
    name: str
    named: bool
    commit: str
    settings: dict[str, Any]
    model: str
    data: str
    # Experiments with the same fingerprints were scored on the same rows, and can be ranked.
    fingerprints: dict[str, str]
    precision: str
    task_identity: dict[str, Any]
    labels: list[Any]
    folds: list[int]
    guesses: dict[str, list[Any]]
    rows: dict[str, int]
    losses: dict[str, list[float]]
    fold_losses: list[list[float]]
    submission_score: float | None
    # For the states that have further scores, such as MAP@k and log loss.
    logits: dict[str, list[list[float]]] = field(default_factory=dict)
    slices: list[str] = field(default_factory=list)
    format_version: int = FORMAT_VERSION

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Experiment":
        record = dict(record)
        if record["format_version"] > FORMAT_VERSION:
            raise RepairError("A later release wrote to this MLflow store. Upgrade to read it.")
        if record.pop("format_version") == 1:
            names, is_regression = record.pop("classes"), record.pop("regression")
            record["task_identity"] = {"names": names, "regression": is_regression}
            # The default of format 1, which null has replaced.
            if record["settings"].get("runtime.max_length") == 128:
                record["settings"] = record["settings"] | {"runtime.max_length": None}
        return cls(**record)

    @property
    def task(self) -> Task:
        return restore_task(self.task_identity)

    @property
    def scorer(self) -> Scorer:
        return Scorer(self.task, self.labels, self.folds, self.slices)
