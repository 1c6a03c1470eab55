"""Ridge regression from a token's co-occurrence features to its row."""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from embedding_repair.core.checkpoint.patch import Rows
from embedding_repair.core.examples import Example
from embedding_repair.core.model_context import ModelContext
from embedding_repair.core.ridge import solve_ridge
from embedding_repair.steps.context.config import ContextConfig

# These bound the time and the memory.
MAX_TOKEN_COUNT, MAX_VOCABULARY_SIZE, MAX_NEIGHBOR_COUNT = 2_000_000, 20_000, 1000


def estimate_rows_from_cooccurrence(
    model: ModelContext,
    texts: Sequence[Example],
    matrix: Tensor,
    token_ids: Tensor,
    config: ContextConfig,
) -> Rows:
    """Blend the estimate with the earlier one in `matrix`, the more the more a token occurs."""
    stream = torch.tensor([token_id for text in texts for token_id in text.ids][:MAX_TOKEN_COUNT])
    counts, intact_ids = stream.bincount(minlength=len(matrix)), model.damage.input_table.intact_ids
    intact_ids = intact_ids[~torch.isin(intact_ids, token_ids)]
    ids = counts.argsort(descending=True, stable=True)[:MAX_VOCABULARY_SIZE]
    ids = ids[counts[ids] >= 2]
    confidence = counts[ids, None] / (counts[ids, None] + config.cooccurrence_half_count)
    mean = matrix[intact_ids].mean(0)
    rows, log_counts = matrix[ids] - mean, counts[ids, None].log()
    indices = torch.full((len(matrix),), -1).index_put((ids,), torch.arange(len(ids)))[stream]

    def sum_neighbors(offsets: Iterable[int], values: Tensor) -> Tensor:
        """For each token, sum `values` over the tokens at these distances from it."""
        pairs = torch.cat([torch.stack([indices, indices.roll(-offset)]) for offset in offsets], 1)
        pairs = pairs[:, (pairs >= 0).all(0) & (pairs[1] < len(values))]
        shape, ones = (len(ids), len(values)), torch.ones(pairs.shape[1])
        return torch.sparse_coo_tensor(pairs, ones, shape, check_invariants=False) @ values

    # Adjacent tokens show a word's syntactic role, and the rare tokens around it its topic.
    one_hot, window = torch.eye(min(MAX_NEIGHBOR_COUNT, len(ids))), config.cooccurrence_window
    adjacent = [sum_neighbors([offset], one_hot).sqrt() for offset in (-1, 1)]
    topic = sum_neighbors(
        {*range(-window, window + 1)} - {0}, rows * (log_counts.max() - log_counts)
    )
    topic -= counts[ids, None] * topic.sum(0) / counts[ids].sum()
    frequency_basis = torch.exp(-((log_counts - torch.arange(1, 10)) ** 2) / 2) / 2
    features = (
        torch.cat([*map(F.normalize, [*adjacent, topic]), frequency_basis], 1) * confidence.sqrt()
    )

    is_word = ~torch.isin(ids, torch.tensor(model.vocabulary.special_ids))
    is_intact, is_query = (torch.isin(ids, part) & is_word for part in (intact_ids, token_ids))
    inputs = features[is_intact]
    weights = solve_ridge(inputs.T @ inputs, inputs.T @ rows[is_intact], config.cooccurrence_alpha)
    earlier = (1 - config.cooccurrence_weight * confidence[is_query]) * rows[is_query]
    values = mean + earlier + config.cooccurrence_spread * (features[is_query] @ weights)
    order = ids[is_query].argsort()
    return Rows(ids[is_query][order], values[order])
