"""Predicting held-out and test texts, optionally blended with a Ridge or SVR probe."""

from collections.abc import Sequence

import numpy as np
import torch

from embedding_repair.core.checkpoint.patch import Patch
from embedding_repair.core.examples import Array, Example
from embedding_repair.core.runtime.frozen_model import FrozenModel
from embedding_repair.core.runtime.inference import predict_with_fp32_fallback
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.core.utils.log import track_progress
from embedding_repair.pipeline.inputs import RepairInputs


def predict_test_outputs(fits: Sequence[tuple[RepairInputs, Patch]]) -> Array:
    """Return the mean outputs of the patched models for the test texts, as in fp32."""
    by_fit = []
    for inputs, patch in fits:
        has_probe, examples = inputs.config.probe.method != "none", inputs.data.test
        # Recomputing small margins keeps one model's predictions, but a blend moves the margins.
        is_blend = has_probe or len(fits) > 1
        requires_fp32 = is_blend or inputs.task.decoder.requires_fp32(inputs.config.submit)
        frozen = inputs.model.load_frozen_model()
        with frozen.patched(patch, examples, requires_fp32=requires_fp32):
            outputs = predict_with_fp32_fallback(frozen, examples)
            by_fit.append(_blend(inputs, frozen, examples, outputs) if has_probe else outputs)
    return fits[0][0].task.blender.average_outputs(by_fit)


def blend_fold_with_probe(inputs: RepairInputs, patch: Patch, outputs: Array) -> Array:
    """Return a fold's `outputs` for its held-out texts, blended with those of its probe."""
    with inputs.model.load_frozen_model().patched(patch, inputs.data.labeled) as frozen:
        return _blend(inputs, frozen, inputs.scored_examples, outputs)


def _blend(
    inputs: RepairInputs, frozen: FrozenModel, examples: Sequence[Example], outputs: Array
) -> Array:
    from sklearn.compose import TransformedTargetRegressor
    from sklearn.linear_model import Ridge
    from sklearn.multioutput import MultiOutputRegressor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import SVR

    config, training, linear = inputs.config.probe, inputs.data.training, frozen.task.linear_model
    assert linear
    features, queries = _pool_hidden_states(frozen, training), _pool_hidden_states(frozen, examples)
    regressor = (
        Ridge(config.penalty * features.shape[1])
        if config.method == "ridge"
        else MultiOutputRegressor(SVR(C=1 / config.penalty))
    )
    probe = TransformedTargetRegressor(
        make_pipeline(StandardScaler(), regressor), transformer=StandardScaler()
    ).fit(features, linear.encode_targets([example.target for example in training]))
    probe_outputs = linear.invert_expectation(probe.predict(queries).reshape(outputs.shape))
    weights = 1 - config.weight, config.weight
    return frozen.task.blender.blend_outputs([outputs, probe_outputs], weights)


@torch.no_grad()
def _pool_hidden_states(frozen: FrozenModel, examples: Sequence[Example]) -> Array:
    """Average the inputs of the top block, since that block may compute only one token."""
    if not frozen.blocks:
        raise RepairError("probe.method needs a model with a plain stack of layers.")
    pooled: dict[int, Array] = {}
    for indices in track_progress(frozen.split_micro_batches(examples), "Embedding"):
        batch = frozen.create_batch(examples, indices)
        states = frozen.compute_hidden_states(batch, len(frozen.blocks) - 1)
        mask = batch.attention_mask[..., None]
        pooled.update(
            zip(indices, ((states * mask).sum(1) / mask.sum(1)).cpu().numpy(), strict=True)
        )
    return np.array([pooled[index] for index in range(len(examples))], float)
