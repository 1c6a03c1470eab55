"""The model's outputs in each state of a repair, recomputed only for texts that a step affects."""

from typing import NamedTuple

import torch
from torch import Tensor

from embedding_repair.core.baselines import zero_non_finite_rows
from embedding_repair.core.checkpoint.patch import Patch
from embedding_repair.core.examples import Array
from embedding_repair.core.runtime.inference import predict_low_precision
from embedding_repair.core.state import RepairState, StepResult
from embedding_repair.core.step import UNREPAIRED
from embedding_repair.core.training.statistics import find_examples_with_tokens
from embedding_repair.pipeline.inputs import RepairInputs
from embedding_repair.steps import STATE_TITLES, STEPS


class PreviousOutputs(NamedTuple):
    """The outputs for the scored examples in another state, and what has changed since."""

    outputs: Array
    change: Patch


def compute_outputs(
    inputs: RepairInputs,
    patch: Patch,
    state_name: str,
    previous: PreviousOutputs | None = None,
    *,
    is_calibrated: bool = False,
) -> Array | None:
    """Return the outputs for the scored examples, or None if there are none or no trained head.

    The frozen model `is_calibrated` if it has just trained rows on similar examples.
    """
    if not ((examples := inputs.scored_examples) and (patch.head or inputs.task.has_trained_head)):
        return None

    def predict(indices: list[int]) -> Array:
        calibration_examples = () if is_calibrated else examples
        with inputs.model.load_frozen_model().patched(patch, calibration_examples) as frozen:
            selected = [examples[index] for index in indices]
            return predict_low_precision(frozen, selected, STATE_TITLES[state_name])

    if previous is None or (token_ids := _find_changed_tokens(inputs, previous.change)) is None:
        return predict([*range(len(examples))])
    outputs = previous.outputs.copy()
    if indices := find_examples_with_tokens(token_ids, examples):
        outputs[indices] = predict(indices)
    return outputs


def compute_step_outputs(
    inputs: RepairInputs, state: RepairState, step: str, result: StepResult
) -> Array | None:
    # A donor may leave some rows as they were.
    patch = zero_non_finite_rows(inputs.model).merge(state.patch).merge(result.patch)
    earlier = [outputs for name, outputs in state.outputs.items() if name != UNREPAIRED]
    previous = PreviousOutputs(earlier[-1], result.patch) if earlier else None
    if not STEPS[step].uses_labels:
        return compute_outputs(inputs, patch, step, previous)
    if previous and inputs.data.labeled:
        previous = previous._replace(outputs=previous.outputs[inputs.data.held_out_indices])
    is_calibrated = bool(result.losses) and not patch.weights
    return compute_outputs(inputs, patch, step, previous, is_calibrated=is_calibrated)


def _find_changed_tokens(inputs: RepairInputs, change: Patch) -> Tensor | None:
    """Return None if `change` may also affect a text that contains none of its tokens."""
    table = inputs.model.tables[0].name
    if inputs.task.objective or change.weights or change.head or change.tables.keys() - {table}:
        return None
    token_ids = change.tables[table].ids if change.tables else torch.empty(0, dtype=torch.long)
    # A model may add a special token by itself, as a decoder does its start token.
    special_ids = torch.tensor(inputs.model.vocabulary.special_ids, dtype=torch.long)
    return None if torch.isin(token_ids, special_ids).any() else token_ids
