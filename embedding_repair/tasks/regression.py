"""Regression of real values, scored by the mean column-wise RMSE (MCRMSE)."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.checkpoint.vocabulary import Vocabulary
from embedding_repair.core.config import DataConfig, FinetuneConfig, SubmitConfig
from embedding_repair.core.examples import Array, Example, Targets
from embedding_repair.core.task.base import Task, create_missing_head_error
from embedding_repair.core.task.decoder import Blender, Decoder, LinearModel
from embedding_repair.core.task.head import ForwardResult
from embedding_repair.core.task.loss import BoundLoss, Loss, LossConfig
from embedding_repair.core.task.metric import Metric
from embedding_repair.core.types import InputSchema, ModelInput, Record
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.tasks.common import heads
from embedding_repair.tasks.common.numbers import parse_numbers

if TYPE_CHECKING:
    from torch import Tensor


class RegressionHead(heads.SequenceHead):
    problem_type = "regression"

    def compute_agreement(self, actual: ForwardResult, reference: ForwardResult) -> dict[str, Any]:
        differences = heads.collect_array(self, actual) - heads.collect_array(self, reference)
        return {"difference": abs(differences).mean(1)}


class SquaredErrorLoss(Loss):
    """A new head trains on standardized targets. A stored head keeps its scale."""

    def __init__(self, *, standardizes: bool) -> None:
        self.standardizes = standardizes

    def bind(self, targets: Targets, config: LossConfig) -> BoundLoss:
        values = np.array(targets, float)
        mean, std = (values.mean(0), values.std(0).clip(1e-9)) if self.standardizes else (0, 1)

        def compute_loss(outputs: "Tensor", examples: Sequence[Example]) -> "Tensor":
            expected = (np.array([example.target for example in examples], float) - mean) / std
            return (outputs - outputs.new_tensor(expected)).square().mean(1).sum()

        def restore_scale(model: Any) -> None:
            layer = heads.find_output_layer(model)
            weight, bias = layer.weight.data, layer.bias.data
            weight *= weight.new_tensor(std)[:, None]
            bias.mul_(bias.new_tensor(std)).add_(bias.new_tensor(mean))

        return (
            BoundLoss(compute_loss, restore_scale) if self.standardizes else BoundLoss(compute_loss)
        )


class ValueDecoder(Decoder):
    def __init__(self, names: Sequence[str]) -> None:
        self.names = names

    def get_columns(self, config: SubmitConfig) -> dict[str, type]:
        if config.top_k > 1 or config.probabilities:
            raise RepairError(
                "submit.top_k and submit.probabilities need classes, not data.targets."
            )
        return {**dict.fromkeys(self.names, float), "id": str}

    def build_rows(
        self, ids: Sequence[str], inputs: Sequence[ModelInput], outputs: Array, config: SubmitConfig
    ) -> list[list[Any]]:
        return [[*values, row_id] for values, row_id in zip(outputs.tolist(), ids, strict=True)]


class ValueBlender(Blender):
    def compute_loss(self, outputs: Array, targets: Targets, *, is_balanced: bool) -> float:
        return float(np.sqrt((np.subtract(outputs, targets) ** 2).mean(0)).mean())


class RidgeModel(LinearModel):
    def fit_predict(
        self, features: Any, targets: Targets, queries: Any, alpha: float | None, is_balanced: bool
    ) -> Array:
        from sklearn.linear_model import Ridge

        values = Ridge(alpha or 3).fit(features, targets).predict(queries)
        return np.reshape(values, (queries.shape[0], -1))


class MeanColumnwiseRmse(Metric):
    key, title, part_key, sign = "mcrmse", "MCRMSE", "rmse", -1

    def compute_statistics(self, targets: Targets, predictions: Targets) -> Array:
        return np.stack([np.subtract(predictions, targets) ** 2, np.ones(np.shape(targets))], 1)

    def compute_part_scores(self, totals: Array) -> Array:
        errors: Array = np.sqrt(super().compute_part_scores(totals))
        return errors

    def get_chance_score(self, examples: Sequence[Example]) -> float:
        return 0.9 * float(np.std([example.target for example in examples], 0).mean())


@dataclass
class RegressionTask(Task):
    token_ids: list[int] = field(default_factory=list)

    key, data_keys = "regress", frozenset({"targets"})
    marker: ClassVar = {"regression": True}

    def __post_init__(self) -> None:
        self.head = RegressionHead(self.names, self.is_new, self.token_ids)
        self.loss, self.linear_model = SquaredErrorLoss(standardizes=self.is_new), RidgeModel()
        self.decoder, self.blender = ValueDecoder(self.names), ValueBlender()
        self.metric = MeanColumnwiseRmse(self.names)

    @classmethod
    def from_source(cls, source: ModelSource) -> Self | None:
        if heads.read_problem_type(source) != RegressionHead.problem_type:
            return None
        token_ids = source.config.get(heads.TARGET_TOKENS_KEY) or []
        return cls(heads.read_output_names(source.config), token_ids=token_ids)

    @classmethod
    def get_input_schema(cls, data: DataConfig) -> InputSchema:
        return heads.get_pair_schema(data)

    @classmethod
    def for_prediction(cls, source: ModelSource, data: DataConfig) -> Self:
        task, names = (
            cls.from_source(source),
            data.targets or heads.read_output_names(source.config),
        )
        if not task or len(names) != len(task.names):
            raise RepairError(
                f"{source.name} has no head for {len(names)} real values. "
                "finetune.new_head=true adds one."
            )
        if heads.has_conflicting_order(names, heads.read_label_names(source.config)):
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
    ) -> tuple[Self, list[list[float]]]:
        if not data.targets:
            raise create_missing_head_error(source)
        task = cls(data.targets, True) if finetune.new_head else cls.for_prediction(source, data)
        columns = [parse_numbers(file, records, name) for name in data.targets]
        return task, [list(values) for values in zip(*columns, strict=True)]

    def bind_vocabulary(self, vocabulary: Vocabulary, finetune: FinetuneConfig) -> Self:
        token_ids = heads.allocate_target_tokens(self, vocabulary, finetune)
        return replace(self, token_ids=token_ids or self.token_ids)
