"""A task's score."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from embedding_repair.core.examples import Array, Example, Targets


class Metric(ABC):
    """The mean of a score for each of `parts`, such as the classes.

    Attributes:
        key: Its name in JSON files and MLflow.
        title: Its name in prose.
        part_key: The name of one part's score.
        sign: 1 if higher is better, and else -1.
        default_output_scores: Keys of `score_outputs` that the results table always shows.
    """

    key: str
    title: str
    part_key: str
    sign = 1
    default_output_scores: tuple[str, ...] = ()

    def __init__(self, parts: Sequence[str]) -> None:
        self.parts = parts

    @abstractmethod
    def compute_statistics(self, targets: Targets, predictions: Targets) -> Array:
        """Return sufficient statistics by [example, numerator or denominator, part]."""

    @abstractmethod
    def get_chance_score(self, examples: Sequence[Example]) -> float:
        """Return the score at which a model is hardly better than one that ignores its input."""

    def compute_part_scores(self, totals: Array) -> Array:
        """Return each part's score, or NaN, from sums of `compute_statistics`."""
        with np.errstate(invalid="ignore"):
            ratios: Array = totals[..., 0, :] / totals[..., 1, :]
        return ratios

    def compute_gain(self, score: float, reference: float) -> float:
        """Return the difference, which is positive if `score` is the better."""
        return self.sign * (score - reference)

    def get_tolerance(self, score: float, *, is_poor: bool = False) -> float:
        """Return the least loss of `score` that counts as harm. A poor score is mostly noise."""
        return 0.1 * max(score, 1) if is_poor else 0.0

    def format_score(self, score: float, sign: str = "") -> str:
        return f"{score:{sign}.3f}"

    def score_outputs(self, outputs: Array, targets: Targets, top_k: int) -> dict[str, Array]:
        """Return, by key, each example's value of the scores that need the raw outputs."""
        return {}

    def score_slices(
        self, targets: Targets, predictions: Targets, slices: Sequence[str]
    ) -> dict[str, float]:
        """Return further scores over all examples, each of which is in one of `slices`."""
        return {}

    def compute_confusion_matrix(self, targets: Targets, predictions: Targets) -> Array | None:
        """Return counts by [true class, predicted class], if the task has classes."""
        return None

    def assign_strata(self, targets: Targets, slices: Sequence[str]) -> list[int]:
        """Return the stratum of each example, for the folds."""
        return [0] * len(targets)

    @property
    def required_strata(self) -> Sequence[str]:
        """The names of the strata that every fold must contain."""
        return []
