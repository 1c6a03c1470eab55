"""Scores over folds, and their uncertainty."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev

import numpy as np

from embedding_repair.core.examples import Array, Targets
from embedding_repair.core.task.base import Task

DIGITS = 5
# Bounds the memory of the bootstrap.
MAX_DRAW_COUNT = 2_000_000
# Of the paired bootstrap test that decides whether one state is clearly better than another.
SELECTION_CONFIDENCE, SELECTION_RESAMPLE_COUNT = 0.9, 1000


@dataclass(frozen=True)
class Scorer:
    """Scores predictions of `targets`, as the mean over `folds` if there are any."""

    task: Task
    targets: Targets
    folds: Sequence[int] = ()
    slices: Sequence[str] = ()

    def score_parts(self, predictions: Targets) -> Array:
        """Return scores by [fold, part]."""
        folds = self._split_folds(self.task.metric.compute_statistics(self.targets, predictions))
        return self.task.metric.compute_part_scores(np.array([fold.sum(0) for fold in folds]))

    def score_folds(self, predictions: Targets) -> list[float]:
        return [float(score) for score in np.nanmean(self.score_parts(predictions), 1)]

    def score(self, predictions: Targets) -> float:
        return fmean(self.score_folds(predictions))

    def compute_gain(self, predictions: Targets, baseline: Targets) -> float:
        """Return the score difference, which is positive if `predictions` are the better."""
        return self.task.metric.compute_gain(self.score(predictions), self.score(baseline))

    def compute_interval(
        self,
        predictions: Targets,
        baseline: Targets | None,
        resample_count: int,
        seed: int,
        confidence: float = 0.95,
    ) -> tuple[float, float]:
        """Return the bootstrap interval of the score or, paired, of its gain over `baseline`."""
        generator, metric = np.random.default_rng(seed), self.task.metric
        sides = predictions, baseline or predictions
        statistics = np.stack([metric.compute_statistics(self.targets, side) for side in sides], 1)
        folds = self._split_folds(statistics)
        values, reference = np.mean(
            [self._resample(f, resample_count, generator) for f in folds], 0
        )
        if baseline is not None:
            values = metric.compute_gain(values, reference)
        low, high = np.quantile(values, [(1 - confidence) / 2, (1 + confidence) / 2])
        return float(low), float(high)

    def is_clearly_better(self, predictions: Targets, baseline: Targets, margin: float = 0) -> bool:
        """Test for a significant gain that exceeds both `margin` and the metric's tolerance."""
        margin = max(margin, self.task.metric.get_tolerance(self.score(predictions)))
        if self.compute_gain(predictions, baseline) <= margin:
            return False
        test = SELECTION_RESAMPLE_COUNT, 0, SELECTION_CONFIDENCE
        return self.compute_interval(predictions, baseline, *test)[0] > 0

    def select_best(self, predictions: Mapping[str, Targets], margin: float = 0) -> str:
        """Return the last key of `predictions`, unless the best one is clearly better."""
        *_, last = predictions
        best = max(
            reversed([*predictions]),
            key=lambda state: self.compute_gain(predictions[state], predictions[last]),
        )
        return (
            best if self.is_clearly_better(predictions[best], predictions[last], margin) else last
        )

    def score_outputs(self, outputs: Array, top_k: int) -> dict[str, float]:
        scores = self.task.metric.score_outputs(outputs, self.targets, top_k)
        return {key: fmean(map(np.mean, self._split_folds(rows))) for key, rows in scores.items()}

    def score_slices(self, predictions: Targets) -> dict[str, float]:
        """Over all the folds together."""
        slices = self.slices or [""] * len(predictions)
        return self.task.metric.score_slices(self.targets, predictions, slices)

    def summarize(self, outputs: Array, top_k: int) -> dict[str, float]:
        """Return every score that applies, rounded."""
        predictions, key = self.task.decoder.decode_predictions(outputs), self.task.metric.key
        by_fold = self.score_folds(predictions)
        scores = {key: fmean(by_fold), f"{key}_std": pstdev(by_fold)}
        scores |= self.score_outputs(outputs, top_k) | self.score_slices(predictions)
        return {name: round(score, DIGITS) for name, score in scores.items()}

    def _split_folds(self, values: Array) -> list[Array]:
        folds = np.array(self.folds or [0] * len(self.targets))
        return [values[folds == fold] for fold in np.unique(folds)]

    def _resample(self, statistics: Array, count: int, generator: np.random.Generator) -> Array:
        """Return both sides' scores on the same resamples, by [side, resample]."""
        # Resampling is one multinomial draw over the distinct rows, of which classes make few.
        rows, sizes = np.unique(statistics, axis=0, return_counts=True)
        chunks = np.array_split(np.arange(count), count * len(sizes) // MAX_DRAW_COUNT + 1)
        draws = (generator.multinomial(sizes.sum(), sizes / sizes.sum(), len(c)) for c in chunks)
        totals = np.concatenate([np.tensordot(draw, rows, 1) for draw in draws])
        scores: Array = np.nanmean(self.task.metric.compute_part_scores(totals), 2).T
        return scores
