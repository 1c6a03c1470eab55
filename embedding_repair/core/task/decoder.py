"""From a model's outputs to predictions and output rows, and combining several models' outputs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from embedding_repair.core.config import SubmitConfig
from embedding_repair.core.examples import Array, Targets
from embedding_repair.core.types import ModelInput


class Decoder:
    def decode_predictions(self, outputs: Array) -> list[Any]:
        """Return `outputs` in the format of the targets."""
        return list(outputs.tolist())

    def format_targets(self, targets: Targets, inputs: Sequence[ModelInput]) -> list[Any]:
        """Return targets or predictions as the user writes them, such as class names."""
        return list(targets)

    def format_outputs(self, outputs: Array, inputs: Sequence[ModelInput]) -> list[Any]:
        """Return what `predict` returns."""
        return self.format_targets(self.decode_predictions(outputs), inputs)

    def describe_target(self, target: Any, model_input: ModelInput) -> str:
        """Return one target or prediction as text for the report."""
        (value,) = self.format_targets([target], [model_input])
        return value if isinstance(value, str) else ", ".join(f"{item:.4g}" for item in value)

    def compute_confidence(self, outputs: Array) -> Array:
        """Return each prediction's probability, or infinity for outputs that have none."""
        return np.full(len(outputs), np.inf)

    def requires_fp32(self, config: SubmitConfig) -> bool:
        """Return whether the output file depends on more than each row's largest output."""
        return True

    def get_columns(self, config: SubmitConfig) -> dict[str, type]:
        """Return the output file's columns. Raises `RepairError` for inapplicable settings."""
        raise NotImplementedError

    def build_rows(
        self, ids: Sequence[str], inputs: Sequence[ModelInput], outputs: Array, config: SubmitConfig
    ) -> list[list[Any]]:
        """Return the output file's rows, in the order of `get_columns`."""
        raise NotImplementedError


class Blender:
    """Combines outputs for the same examples. The base class serves real values."""

    def average_outputs(self, outputs: Sequence[Array]) -> Array:
        """Return the mean of several fits of one model."""
        mean: Array = np.mean(outputs, 0)
        return mean

    def blend_outputs(self, outputs: Sequence[Array], weights: Sequence[float]) -> Array:
        """Return the weighted mean of different models' outputs."""
        return np.tensordot(weights, np.array(outputs), 1)

    def compute_loss(self, outputs: Array, targets: Targets, *, is_balanced: bool) -> float:
        """Return the loss that an ensemble's weights minimize."""
        raise NotImplementedError

    def describe_weighting(self, *, is_balanced: bool) -> str:
        """Return a label for the class weighting, if `is_balanced` has any effect."""
        return ""


class LinearModel(ABC):
    """For probes, stacking and baselines, where each example has a fixed number of outputs."""

    def encode_targets(self, targets: Targets) -> Array:
        """Return the targets as a matrix of numbers."""
        return np.array(targets, float)

    def compute_expectation(self, outputs: Array) -> Array:
        """Return the expectation of `encode_targets` under `outputs`."""
        return outputs

    def invert_expectation(self, expectation: Array) -> Array:
        """Return outputs that have this `expectation`."""
        return expectation

    @abstractmethod
    def fit_predict(
        self, features: Any, targets: Targets, queries: Any, alpha: float | None, is_balanced: bool
    ) -> Array:
        """Fit `features` and return outputs for `queries`. An `alpha` of None suits TF-IDF."""
