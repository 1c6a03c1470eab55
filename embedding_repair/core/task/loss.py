"""What a task trains on: its labels, or the texts themselves."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.examples import Example, Targets

if TYPE_CHECKING:
    from torch import Tensor


class LossConfig(NamedTuple):
    is_balanced: bool = False
    min_weight: float = 0.0
    max_weight: float | None = None
    recalibrate: bool = False


class BoundLoss(NamedTuple):
    """`compute` sums over a batch's outputs and examples. `finalize` adjusts the trained model."""

    compute: Callable[["Tensor", Sequence[Example]], "Tensor"]
    finalize: Callable[[Any], None] = lambda model: None


class Loss(ABC):
    @abstractmethod
    def bind(self, targets: Targets, config: LossConfig) -> BoundLoss:
        """Return the loss, with any statistics that it needs of the training `targets`."""

    def has_training_target(self, example: Example) -> bool:
        """Return whether the loss can learn from `example`."""
        return True

    def check_targets(self, targets: Targets, predictions: Sequence[Targets]) -> None:  # noqa: B027
        """Raise `RepairError` if the `predictions` of some state show `targets` to be misread."""


class SelfSupervisedObjective(ABC):
    @abstractmethod
    def build_example(self, text: Example, seed: int = 0) -> Example:
        """Return the example that poses the objective on `text`."""


class LanguageObjective(SelfSupervisedObjective):
    """Predicting the tokens in `Example.labels`."""

    def build_open_example(self, text: Example) -> Example:
        """Return an example whose inputs do not reveal its labels."""
        return self.build_example(text)

    def get_query_token_id(self, source: ModelSource) -> int | None:
        """Return the mask or decoder start token that every prediction depends on, if any."""
        return None


def compute_token_losses(logits: "Tensor", labels: "Tensor") -> "Tensor":
    """Return the cross-entropy at each position, which is 0 where the label is IGNORE_INDEX."""
    from torch.nn.functional import cross_entropy

    losses = cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none")
    return losses.view_as(labels)


def compute_unigram_entropy(examples: Sequence[Example]) -> float:
    counts = np.array([*Counter(token for example in examples for token in example.ids).values()])
    return float(-(counts * np.log(counts / counts.sum())).sum() / counts.sum())
