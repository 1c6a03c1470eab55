"""Multiple choice: the model reads the text with each choice in turn, and gives each a logit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from string import ascii_uppercase
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.checkpoint.vocabulary import Vocabulary
from embedding_repair.core.config import DataConfig, FinetuneConfig
from embedding_repair.core.examples import Array, Batch, Example, Targets
from embedding_repair.core.task.base import Task, create_missing_head_error
from embedding_repair.core.task.encoder import InputEncoder
from embedding_repair.core.task.head import ForwardResult
from embedding_repair.core.types import ColumnSpec, InputSchema, ModelInput, Record, normalize_name
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.tasks.common import classes, heads
from embedding_repair.tasks.common.labels import encode_labels

if TYPE_CHECKING:
    from torch import Tensor


class ChoiceEncoder(InputEncoder):
    def __init__(self, columns: Sequence[str]) -> None:
        super().__init__()
        self.columns = columns

    def read_input(self, file: str, record: Record, data: DataConfig) -> ModelInput:
        if empty := [name for name in self.columns if not record.cells[name].strip()]:
            raise record.create_error(file, f"the choice {empty[0]!r} is empty.")
        return {"text": record.text, "choices": [record.cells[name] for name in self.columns]}

    def encode(
        self, vocabulary: Vocabulary, inputs: Sequence[Any], max_length: int | None
    ) -> list[Example]:
        pairs = [(item["text"], choice) for item in inputs for choice in item["choices"]]
        encoded = iter(vocabulary.sequences.encode(pairs, max_length or self.default_max_length))
        return [Example.from_sequences([next(encoded) for _ in item["choices"]]) for item in inputs]

    def count_truncated(
        self, vocabulary: Vocabulary, inputs: Sequence[Any], max_length: int | None
    ) -> int:
        longest = [{"text": item["text"], "pair": max(item["choices"], key=len)} for item in inputs]
        return super().count_truncated(vocabulary, longest, max_length)


class ChoiceHead(heads.LinearHead):
    auto_class_name = "AutoModelForMultipleChoice"

    def build_inputs(self, batch: Batch, config: Any) -> dict[str, Any]:
        # Each sequence is a question with one choice, so that any number of choices works.
        return {name: values[:, None] for name, values in batch.model_inputs.items()}

    def extract_outputs(self, result: Any, batch: Batch) -> "Tensor":
        logits: Tensor = result.logits.view(len(batch.indices), -1)
        return logits

    def compute_agreement(self, actual: ForwardResult, reference: ForwardResult) -> dict[str, Any]:
        return heads.compare_class_outputs(self, actual, reference)


class Accuracy(classes.MacroF1):
    key = title = part_key = "accuracy"
    default_output_scores = ("log_loss",)

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(names)
        self.parts = ["choices"]

    def compute_statistics(self, targets: Targets, predictions: Targets) -> Array:
        return np.stack([np.equal(targets, predictions), np.ones(len(targets))], 1)[..., None]


@dataclass
class MultipleChoiceTask(Task):
    """Its `names` are those of the file's choice columns."""

    assumed_order: list[str] | None = None

    key, data_keys = "choose", frozenset({"labels", "choice_columns"})
    marker: ClassVar = {"kind": "choose"}

    def __post_init__(self) -> None:
        self.structured_encoder = ChoiceEncoder(self.names)
        self.head, self.metric = ChoiceHead(self.names, self.is_new), Accuracy(self.names)
        # A choice's position means nothing, so there is nothing to balance.
        self.loss = classes.CrossEntropyLoss(len(self.names), self.assumed_order, can_balance=False)
        self.decoder = classes.ClassDecoder(self.names)
        self.blender = classes.ProbabilityBlender(can_balance=False)
        self.linear_model = classes.LogisticModel(len(self.names))

    @classmethod
    def from_source(cls, source: ModelSource) -> Self | None:
        return cls() if source.head_class.endswith("ForMultipleChoice") else None

    @classmethod
    def get_input_schema(cls, data: DataConfig) -> InputSchema:
        columns = [*map(ColumnSpec, _get_choice_columns(data))]
        return InputSchema(columns, text_names=("context", "question", "prompt"))

    @classmethod
    def for_prediction(cls, source: ModelSource, data: DataConfig) -> Self:
        if not cls.from_source(source):
            raise create_missing_head_error(source, cls.key)
        return cls(_get_choice_columns(data))

    @classmethod
    def for_training(
        cls,
        source: ModelSource,
        file: str,
        records: Sequence[Record],
        data: DataConfig,
        finetune: FinetuneConfig,
    ) -> tuple[Self, list[int]]:
        """A label names the right choice by its column, its letter or its index."""
        names, is_new = _get_choice_columns(data), finetune.new_head
        task = cls(names, is_new) if is_new else cls.for_prediction(source, data)
        expected, letters = data.labels or names, list(ascii_uppercase[: len(names)])
        if len(expected) != len(names):
            raise RepairError(f"data.labels has {len(expected)} classes, for {len(names)} choices.")
        actual = {normalize_name(record.label or "") for record in records}
        if not actual & {*map(normalize_name, expected)} and actual & {
            *map(normalize_name, letters)
        }:
            expected = letters
        targets, file_labels = encode_labels(file, records, expected, len(names))
        return replace(task, assumed_order=None if is_new else file_labels), targets


def _get_choice_columns(data: DataConfig) -> list[str]:
    if not data.choice_columns:
        raise RepairError(
            "Multiple choice needs data.choice_columns: the columns that hold the choices, as in "
            "data.choice_columns=[A,B,C,D]."
        )
    return data.choice_columns
