"""Context inversion: ridge regression from a zeroed token's hidden state to its row."""

from collections.abc import Sequence

import torch
from torch import Tensor

from embedding_repair.core.checkpoint.patch import Patch, Rows
from embedding_repair.core.examples import Example
from embedding_repair.core.model_context import ModelContext
from embedding_repair.core.ridge import solve_ridge
from embedding_repair.core.runtime.frozen_model import FrozenModel
from embedding_repair.core.state import StepResult
from embedding_repair.steps.context.config import ContextConfig
from embedding_repair.steps.context.masking import TokenMasker

MAX_TOKEN_COUNT = 120_000


def invert_contexts(
    model: ModelContext,
    frozen: FrozenModel,
    texts: Sequence[Example],
    depth: int,
    token_ids: Tensor,
    config: ContextConfig,
) -> StepResult:
    """Intact tokens are zeroed on purpose, as the regression's training data."""
    matrix, mask_id = frozen.embedding.matrix, model.vocabulary.tokenizer.mask_token_id
    rates = torch.zeros(len(matrix))
    rates[model.damage.input_table.intact_ids], rates[token_ids] = config.mask_rate, 1
    rates[model.vocabulary.special_ids] = 0
    zeros = Rows(torch.tensor([mask_id]), torch.zeros(1, matrix.shape[1]))
    with frozen.patched(Patch({frozen.table_name: zeros})):
        masker = TokenMasker(frozen, depth, mask_id, rates, config.seed)
        states, ids, is_masked = masker.collect_states(texts, MAX_TOKEN_COUNT)
    is_query = is_masked & torch.isin(ids, token_ids)
    is_training = is_masked & ~is_query
    if not is_training.any() or not is_query.any():
        return StepResult.skip("the texts contain too few words to learn from")

    targets, inputs = matrix.cpu()[ids[is_training]], states[is_training]
    mean, std = inputs.mean(0), inputs.std(0, correction=0).clamp_min(1e-6)
    inputs, alpha = (inputs - mean) / std, config.inversion_alpha * len(inputs)
    weights = solve_ridge(inputs.T @ inputs, inputs.T @ (targets - targets.mean(0)), alpha)
    estimates = (states[is_query] - mean) / std @ weights + targets.mean(0)
    unique_ids, indices, counts = ids[is_query].unique(return_inverse=True, return_counts=True)
    sums = torch.zeros(len(unique_ids), targets.shape[1]).index_add_(0, indices, estimates)
    patch = Patch({frozen.table_name: Rows(unique_ids, sums / counts[:, None])})
    return StepResult(patch, precision=frozen.precision)
