"""Multi-label classification: each class applies or not, independently of the others."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.config import DataConfig, FinetuneConfig, SubmitConfig
from embedding_repair.core.examples import Array, Example, Targets
from embedding_repair.core.task.base import Task, create_missing_head_error
from embedding_repair.core.task.decoder import Blender, Decoder
from embedding_repair.core.task.head import ForwardResult
from embedding_repair.core.task.loss import BoundLoss, Loss, LossConfig
from embedding_repair.core.task.metric import Metric
from embedding_repair.core.types import InputSchema, ModelInput, Record, normalize_name
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.tasks.common import heads
from embedding_repair.tasks.common.classes import log_clipped

if TYPE_CHECKING:
    from torch import Tensor

INDICATORS = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}


def _sigmoid(logits: Array) -> Array:
    probabilities: Array = np.exp(-np.logaddexp(0, -logits))
    return probabilities


class MultiLabelHead(heads.SequenceHead):
    problem_type = "multi_label_classification"

    def compute_agreement(self, actual: ForwardResult, reference: ForwardResult) -> dict[str, Any]:
        first, second = (heads.collect_array(self, side) for side in (actual, reference))
        return {
            "agreement": ((first > 0) == (second > 0)).all(1),
            "difference": abs(_sigmoid(first) - _sigmoid(second)).mean(1),
        }


class BinaryCrossEntropyLoss(Loss):
    def bind(self, targets: Targets, config: LossConfig) -> BoundLoss:
        from torch.nn.functional import binary_cross_entropy_with_logits

        def compute_loss(logits: "Tensor", examples: Sequence[Example]) -> "Tensor":
            expected = logits.new_tensor([example.target for example in examples])
            return binary_cross_entropy_with_logits(logits, expected) * len(examples)

        return BoundLoss(compute_loss)


class LabelSetDecoder(Decoder):
    def __init__(self, names: Sequence[str]) -> None:
        self.names = names

    def decode_predictions(self, outputs: Array) -> list[Any]:
        return list((outputs > 0).astype(int).tolist())

    def format_targets(self, targets: Targets, inputs: Sequence[ModelInput]) -> list[Any]:
        return [[*compress(self.names, target)] for target in targets]

    def describe_target(self, target: Any, model_input: ModelInput) -> str:
        return ", ".join(compress(self.names, target)) or "no class"

    def compute_confidence(self, outputs: Array) -> Array:
        return _sigmoid(abs(outputs).min(1))

    def get_columns(self, config: SubmitConfig) -> dict[str, type]:
        if config.top_k > 1:
            raise RepairError(f"submit.top_k must be 1 for a multi-label head, got {config.top_k}.")
        probabilities = {f"p_{name}": float for name in self.names if config.probabilities}
        # JSON, since a class name may contain the space that separates a list in a CSV cell.
        return {"labels": str, "id": str, **probabilities}

    def build_rows(
        self, ids: Sequence[str], inputs: Sequence[ModelInput], outputs: Array, config: SubmitConfig
    ) -> list[list[Any]]:
        probabilities = _sigmoid(outputs).tolist() if config.probabilities else [[]] * len(ids)
        rows = zip(self.format_outputs(outputs, inputs), ids, probabilities, strict=True)
        return [
            [json.dumps(names, ensure_ascii=False), row_id, *values]
            for names, row_id, values in rows
        ]


class SigmoidBlender(Blender):
    def blend_outputs(self, outputs: Sequence[Array], weights: Sequence[float]) -> Array:
        probabilities = np.tensordot(weights, _sigmoid(np.array(outputs)), 1)
        logits: Array = log_clipped(probabilities) - log_clipped(1 - probabilities)
        return logits

    def compute_loss(self, outputs: Array, targets: Targets, *, is_balanced: bool) -> float:
        return float((np.logaddexp(0, outputs) - outputs * np.array(targets)).mean())


class MultiLabelF1(Metric):
    key, title, part_key = "macro_f1", "macro-F1", "f1"

    def compute_statistics(self, targets: Targets, predictions: Targets) -> Array:
        true, predicted = np.array(targets), np.array(predictions)
        return np.stack([2 * true * predicted, true + predicted], 1)

    def get_chance_score(self, examples: Sequence[Example]) -> float:
        """The best constant prediction is every class."""
        frequencies = np.mean([example.target for example in examples], 0)
        score = float(np.mean(2 * frequencies / (1 + frequencies)))
        return score + 0.1 * (1 - score)


@dataclass
class MultiLabelTask(Task):
    key, data_keys = "multi_label", frozenset({"targets"})
    marker: ClassVar = {"kind": "multi_label"}

    def __post_init__(self) -> None:
        self.head, self.loss = MultiLabelHead(self.names, self.is_new, []), BinaryCrossEntropyLoss()
        self.decoder, self.blender = LabelSetDecoder(self.names), SigmoidBlender()
        self.metric = MultiLabelF1(self.names)

    @classmethod
    def from_source(cls, source: ModelSource) -> Self | None:
        is_multi_label = heads.read_problem_type(source) == MultiLabelHead.problem_type
        return cls(heads.read_output_names(source.config)) if is_multi_label else None

    @classmethod
    def get_input_schema(cls, data: DataConfig) -> InputSchema:
        return heads.get_pair_schema(data)

    @classmethod
    def for_prediction(cls, source: ModelSource, data: DataConfig) -> Self:
        if not (task := cls.from_source(source)):
            raise create_missing_head_error(source, cls.key)
        names, stored_names = data.targets or task.names, heads.read_label_names(source.config)
        if len(names) != len(task.names) or heads.has_conflicting_order(names, stored_names):
            raise RepairError(f"data.targets is {names}, but the model's outputs are {task.names}.")
        return replace(task, names=names)

    @classmethod
    def for_training(
        cls,
        source: ModelSource,
        file: str,
        records: Sequence[Record],
        data: DataConfig,
        finetune: FinetuneConfig,
    ) -> tuple[Self, list[list[int]]]:
        if not data.targets or len(data.targets) < 2:
            raise RepairError(
                f"A multi-label head needs data.targets: a column of {file} with 0 or 1 for each "
                "of its two or more classes, in the order of its outputs."
            )
        task = cls(data.targets, True) if finetune.new_head else cls.for_prediction(source, data)
        return task, [
            [_parse_indicator(file, record, name) for name in task.names] for record in records
        ]


def _parse_indicator(file: str, record: Record, column: str) -> int:
    if (value := INDICATORS.get(normalize_name(cell := str(record.cells[column])))) is None:
        raise record.create_error(file, f"{column!r} must be 0 or 1, got {cell[:40]!r}.")
    return value
