"""A model's outputs for many examples."""

from collections.abc import Sequence

import numpy as np
import torch

from embedding_repair.core.examples import Array, Example
from embedding_repair.core.runtime.frozen_model import FrozenModel
from embedding_repair.core.utils.log import track_progress

# The examples with the smallest margins, which are always recomputed in fp32.
AUDIT_COUNT = 48


@torch.no_grad()
def predict_low_precision(
    model: FrozenModel, examples: Sequence[Example], title: str = "Scoring"
) -> Array:
    """Return the outputs in the model's current precision, which suffices for a score."""
    micro_batches = model.split_micro_batches(examples)
    batches = (model.create_batch(examples, part) for part in track_progress(micro_batches, title))
    # Copied to the CPU last, so that a GPU is not synchronized after every pass.
    with model.autocast():
        results = [(model.forward(batch).clone(), batch) for batch in batches]
    outputs = np.array([row for pair in results for row in model.task.head.collect_outputs(*pair)])
    return outputs[np.argsort(np.concatenate(micro_batches))]


def predict_with_fp32_fallback(model: FrozenModel, examples: Sequence[Example]) -> Array:
    """Recompute in fp32 until every other margin exceeds the largest error seen."""
    outputs = predict_low_precision(model, examples, "Predicting")
    if model.precision == "fp32" or not model.task.linear_model or outputs.shape[1] < 2:
        return outputs
    second, best = np.sort(outputs)[:, -2:].T
    margins = np.nan_to_num(best - second, posinf=0)
    is_pending, max_error = np.ones(len(examples), dtype=bool), 0.0
    indices = margins.argsort(stable=True)[:AUDIT_COUNT]
    while len(indices):
        with model.force_fp32():
            exact = predict_low_precision(model, [examples[i] for i in indices], "Recomputing")
        errors = np.nan_to_num(exact - outputs[indices], posinf=0, neginf=0)
        max_error = max(max_error, float(np.ptp(errors, 1).max()))
        outputs[indices], is_pending[indices] = exact, False
        indices = np.flatnonzero(is_pending & (margins < max_error))
    return outputs
