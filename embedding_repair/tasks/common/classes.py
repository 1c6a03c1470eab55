"""Components for outputs that are logits over classes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from embedding_repair.core.config import SubmitConfig
from embedding_repair.core.examples import Array, Example, Targets
from embedding_repair.core.task.decoder import Blender, Decoder, LinearModel
from embedding_repair.core.task.loss import BoundLoss, Loss, LossConfig
from embedding_repair.core.task.metric import Metric
from embedding_repair.core.types import ModelInput
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.tasks.common.heads import find_output_layer
from embedding_repair.tasks.common.labels import check_label_order

if TYPE_CHECKING:
    from torch import Tensor

MIN_PROBABILITY = 1e-6
# In nats. Ratios of smaller values are noise.
MIN_INFORMATION = 1e-6
# Mutual information falls only if a step does harm, so the collapse check can be strict.
MIN_RETAINED_INFORMATION = 0.7


def softmax(logits: Array) -> Array:
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    probabilities: Array = odds / odds.sum(-1, keepdims=True)
    return probabilities


def log_clipped(probabilities: Array) -> Array:
    logs: Array = np.log(probabilities.clip(MIN_PROBABILITY))
    return logs


def compute_log_losses(logits: Array, targets: Targets) -> Array:
    return -log_clipped(softmax(logits))[np.arange(len(logits)), list(targets)]


def compute_mutual_information(logits: Array) -> float:
    """Between a text, which is the first axis, and its predicted class."""
    probabilities = softmax(logits).clip(1e-300)
    divergences = (probabilities * np.log(probabilities / probabilities.mean(0))).sum(-1)
    return max(float(divergences.mean()), MIN_INFORMATION)


def count_confusions(class_count: int, targets: Targets, predictions: Targets) -> Array:
    counts = np.zeros((class_count, class_count), dtype=int)
    np.add.at(counts, (targets, predictions), 1)
    return counts


def _compute_balanced_weights(class_count: int, targets: Targets) -> Array:
    counts = np.bincount(targets, minlength=class_count).clip(1)
    weights: Array = len(targets) / class_count / counts
    return weights


def _rank_classes(logits: Array, count: int) -> Array:
    return np.argsort(-logits, 1, kind="stable")[:, :count]


class CrossEntropyLoss(Loss):
    """`assumed_order` holds the file's label for each output, unless the config confirms it."""

    def __init__(
        self, class_count: int, assumed_order: list[str] | None, *, can_balance: bool = True
    ) -> None:
        self.class_count, self.assumed_order = class_count, assumed_order
        self.can_balance = can_balance

    def bind(self, targets: Targets, config: LossConfig) -> BoundLoss:
        weights = np.ones(self.class_count)
        if config.is_balanced and self.can_balance:
            weights = _compute_balanced_weights(self.class_count, targets)
            weights = weights.clip(config.min_weight, config.max_weight)

        def compute_loss(logits: "Tensor", examples: Sequence[Example]) -> "Tensor":
            one_hot = np.eye(self.class_count)[[example.target for example in examples]]
            return -(logits.log_softmax(1) * logits.new_tensor(one_hot * weights)).sum()

        def remove_class_weights(model: Any) -> None:
            """A class weight multiplies the class's odds, which the bias can undo."""
            bias = find_output_layer(model).bias.data
            bias -= bias.new_tensor(np.log(weights))

        if config.recalibrate:
            return BoundLoss(compute_loss, remove_class_weights)
        return BoundLoss(compute_loss)

    def check_targets(self, targets: Targets, predictions: Sequence[Targets]) -> None:
        if self.assumed_order:
            matrices = [count_confusions(self.class_count, targets, state) for state in predictions]
            check_label_order(self.assumed_order, matrices)


class ClassDecoder(Decoder):
    def __init__(self, names: Sequence[str]) -> None:
        self.names = names

    def decode_predictions(self, outputs: Array) -> list[Any]:
        return list(outputs.argmax(1).tolist())

    def format_targets(self, targets: Targets, inputs: Sequence[ModelInput]) -> list[Any]:
        return [self.names[index] for index in targets]

    def compute_confidence(self, outputs: Array) -> Array:
        confidence: Array = softmax(outputs).max(1)
        return confidence

    def requires_fp32(self, config: SubmitConfig) -> bool:
        return config.top_k > 1 or config.probabilities or bool(config.sample)

    def get_columns(self, config: SubmitConfig) -> dict[str, type]:
        if config.top_k > 1 and (spaced := [name for name in self.names if len(name.split()) > 1]):
            raise RepairError(
                f"submit.top_k separates classes by spaces, so the class {spaced[0]!r} needs a "
                "name without one."
            )
        probabilities = {f"p_{name}": float for name in self.names if config.probabilities}
        return {"labels": str, "id": str, **probabilities}

    def build_rows(
        self, ids: Sequence[str], inputs: Sequence[ModelInput], outputs: Array, config: SubmitConfig
    ) -> list[list[Any]]:
        rankings = _rank_classes(outputs, config.top_k).tolist()
        probabilities = softmax(outputs).tolist() if config.probabilities else [[]] * len(ids)
        return [
            [" ".join(self.format_targets(ranking, ())), row_id, *values]
            for row_id, ranking, values in zip(ids, rankings, probabilities, strict=True)
        ]


class ProbabilityBlender(Blender):
    def __init__(self, *, can_balance: bool = True) -> None:
        self.can_balance = can_balance

    def blend_outputs(self, outputs: Sequence[Array], weights: Sequence[float]) -> Array:
        return log_clipped(np.tensordot(weights, softmax(np.array(outputs)), 1))

    def compute_loss(self, outputs: Array, targets: Targets, *, is_balanced: bool) -> float:
        weights = _compute_balanced_weights(outputs.shape[1], targets)[list(targets)]
        losses = compute_log_losses(outputs, targets)
        return float(np.average(losses, weights=weights if is_balanced else None))

    def describe_weighting(self, *, is_balanced: bool) -> str:
        return "balanced" if is_balanced and self.can_balance else ""


class LogisticModel(LinearModel):
    def __init__(self, class_count: int) -> None:
        self.class_count = class_count

    def encode_targets(self, targets: Targets) -> Array:
        return np.eye(self.class_count)[list(targets)]

    def compute_expectation(self, outputs: Array) -> Array:
        return softmax(outputs)

    def invert_expectation(self, expectation: Array) -> Array:
        return log_clipped(expectation)

    def fit_predict(
        self, features: Any, targets: Targets, queries: Any, alpha: float | None, is_balanced: bool
    ) -> Array:
        from sklearn.linear_model import LogisticRegression

        model = LogisticRegression(
            C=1 / (alpha or 1), class_weight="balanced" if is_balanced else None, max_iter=1000
        ).fit(features, targets)
        # A rare class may be absent from the training rows.
        probabilities = np.zeros((queries.shape[0], self.class_count))
        probabilities[:, model.classes_] = model.predict_proba(queries)
        return log_clipped(probabilities)


class MacroF1(Metric):
    """With `requires_all_classes`, every fold must contain every class."""

    key, title, part_key = "macro_f1", "macro-F1", "f1"

    def __init__(self, names: Sequence[str], *, requires_all_classes: bool = False) -> None:
        super().__init__(names)
        self.class_count, self.requires_all_classes = len(names), requires_all_classes

    def compute_statistics(self, targets: Targets, predictions: Targets) -> Array:
        """A class that is neither present nor predicted has no score."""
        true, predicted = (np.eye(self.class_count)[list(side)] for side in (targets, predictions))
        return np.stack([2 * true * predicted, true + predicted], 1)

    def get_chance_score(self, examples: Sequence[Example]) -> float:
        return 1 / self.class_count + 0.1

    def score_outputs(self, outputs: Array, targets: Targets, top_k: int) -> dict[str, Array]:
        scores = {"log_loss": compute_log_losses(outputs, targets)}
        if top_k > 1:
            # With one true class, average precision is its reciprocal rank, or 0 past `top_k`.
            hits = _rank_classes(outputs, top_k) == np.array(targets)[:, None]
            scores[f"map_at_{top_k}"] = hits @ (1 / np.arange(1, hits.shape[1] + 1))
        return scores

    def compute_confusion_matrix(self, targets: Targets, predictions: Targets) -> Array:
        return count_confusions(self.class_count, targets, predictions)

    def assign_strata(self, targets: Targets, slices: Sequence[str]) -> list[int]:
        return list(targets)

    @property
    def required_strata(self) -> Sequence[str]:
        return self.parts if self.requires_all_classes else []
