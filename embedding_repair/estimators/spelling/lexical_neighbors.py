"""A token's row as a learned weighted sum of the rows of similarly spelled intact tokens."""

import math
from bisect import bisect_left
from collections import Counter
from os.path import commonprefix

import torch
from torch import Tensor, nn

from embedding_repair.core.checkpoint.chunks import map_chunks
from embedding_repair.core.checkpoint.vocabulary import Spelling
from embedding_repair.core.config import SpellingConfig
from embedding_repair.core.utils.seeding import seed_generators

# Each categorical feature of a pair has this many codes; rarer suffixes share code 0.
CODE_COUNT, CATEGORICAL_COUNT, NUMERIC_COUNT = 300, 6, 4
CHUNK_SIZE, MAX_COLUMN_COUNT = 256, 768
# A small vocabulary gets fewer steps, or the network would memorize it.
ROWS_PER_STEP = 20


class NeighborWeighter(nn.Module):
    """Weights each neighbor by how its spelling differs and how well the others agree with it."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.categorical = nn.EmbeddingBag(CATEGORICAL_COUNT * CODE_COUNT, size, mode="sum")
        self.numeric = nn.Linear(NUMERIC_COUNT, size)
        self.encoder = nn.Sequential(nn.GELU(), nn.Linear(size, size), nn.GELU())
        self.scorer = nn.Sequential(nn.Linear(3 * size, size), nn.GELU(), nn.Linear(size, 1))
        self.categorical.weight.data *= 0.1

    def forward(self, codes: Tensor, ranks: Tensor, gram: Tensor) -> Tensor:
        norms = gram.diagonal(dim1=1, dim2=2).sqrt().clamp_min(1e-6)
        cosines = (
            gram / norms[:, :, None] / norms[:, None] * (1 - torch.eye(gram.shape[1]).to(gram))
        )
        numeric = torch.cat([ranks, torch.stack([norms, cosines.amax(2)], 2)], 2)
        offsets = CODE_COUNT * torch.arange(CATEGORICAL_COUNT).to(codes)
        embedded = self.categorical(codes.flatten(0, 1) + offsets).view(*codes.shape[:2], -1)
        encoded = self.encoder(embedded + self.numeric(numeric))
        context = [encoded, cosines @ encoded, encoded.mean(1, keepdim=True).expand_as(encoded)]
        weights: Tensor = self.scorer(torch.cat(context, 2))[..., 0]
        return 0.1 * weights


def fit_neighbor_weights(
    spellings: list[Spelling], ids: Tensor, centered: Tensor, intact: Tensor, config: SpellingConfig
) -> tuple[Tensor, Tensor]:
    """Return, for every token, the indices of its intact neighbors and their weights."""
    device = centered.device
    neighbors, codes = (
        item.to(device) for item in _find_neighbors(spellings, intact, config.relatives)
    )
    # Ids follow frequency in most vocabularies.
    rank = ids.to(device).log1p() / 3 - 3
    ranks = torch.stack([rank[neighbors], rank[:, None].expand_as(neighbors)], 2)
    # A subset of a wide matrix's columns measures similarity as well as all of them.
    centered = centered[:, :: math.ceil(centered.shape[1] / MAX_COLUMN_COUNT)].contiguous()
    mean_square_norm = centered.norm(dim=1)[intact].square().mean().clamp_min(1e-30)
    all_indices = torch.arange(len(ids), device=device)

    def compute_inner_products(indices: Tensor) -> Tensor:
        rows = centered[torch.cat([neighbors[indices], indices[:, None]], 1)]
        return torch.div(rows[:, :-1] @ rows.mT, mean_square_norm)

    def compute_weights(indices: Tensor) -> Tensor:
        weights: Tensor = weighter(codes[indices], ranks[indices], gram[indices])
        return weights

    products = map_chunks(compute_inner_products, all_indices, CHUNK_SIZE)
    gram, cross = products[..., :-1], products[..., -1]
    with seed_generators(config.seed), torch.enable_grad():
        weighter, lr = (
            NeighborWeighter(config.relatives_hidden_size).to(device),
            config.relatives_lr,
        )
        optimizer = torch.optim.AdamW(
            weighter.parameters(), lr, weight_decay=config.relatives_weight_decay, fused=True
        )
        step_count = min(config.relatives_steps, len(intact) // ROWS_PER_STEP)
        for step in range(step_count):
            optimizer.param_groups[0]["lr"] = lr * (1 - step / step_count)
            indices = intact[torch.randint(len(intact), (config.relatives_batch_size,))].to(device)
            weights = compute_weights(indices)
            # The squared error of the weighted sum, from inner products alone.
            errors = ((weights[:, None] @ gram[indices])[:, 0] - 2 * cross[indices]) * weights
            optimizer.zero_grad()
            errors.sum(1).mean().backward()
            optimizer.step()
    with torch.no_grad():
        return neighbors, map_chunks(compute_weights, all_indices, CHUNK_SIZE)


def _find_neighbors(spellings: list[Spelling], intact: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Three quarters are neighbors by prefix, and one quarter by suffix."""
    words = [spelling.letters.lower() for spelling in spellings]
    by_prefix, prefix_codes = _find_sorted_neighbors(words, intact, count - count // 4)
    by_suffix, suffix_codes = _find_sorted_neighbors([w[::-1] for w in words], intact, count // 4)
    neighbors = torch.cat([by_prefix, by_suffix], 1)
    codes = torch.cat([prefix_codes, suffix_codes + CODE_COUNT // 2], 1)
    shapes = torch.tensor(
        [s.starts_word + 2 * s.letters[:1].isupper() + 4 * s.letters.isupper() for s in spellings]
    )
    return neighbors, torch.cat([codes, (8 * shapes[:, None] + shapes[neighbors])[..., None]], 2)


def _find_sorted_neighbors(words: list[str], intact: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return each word's neighbors in sorted order, and codes for their prefix and suffixes."""
    order = torch.tensor(sorted(intact.tolist(), key=words.__getitem__))
    sorted_words = [words[index] for index in order.tolist()]
    self_positions = torch.full((len(words),), len(words) + count)
    self_positions[order] = torch.arange(len(order))
    centers = torch.tensor([bisect_left(sorted_words, word) for word in words])
    positions = centers[:, None] + torch.arange(count) - count // 2
    neighbors = order[(positions + (positions >= self_positions[:, None])) % len(order)]

    codes = torch.zeros(len(words), count, CATEGORICAL_COUNT - 1, dtype=torch.long)
    suffix_codes: dict[str, int] = {}
    # The nearest column comes first, since its suffixes are the most informative.
    for column in sorted(range(count), key=lambda column: abs(column - count // 2)):
        neighbor_words = [words[index] for index in neighbors[:, column].tolist()]
        lengths = [len(commonprefix(pair)) for pair in zip(words, neighbor_words, strict=True)]
        for side, texts in enumerate((words, neighbor_words)):
            suffixes = [text[length:] for text, length in zip(texts, lengths, strict=True)]
            if not suffix_codes:
                most_common = Counter(suffixes).most_common(CODE_COUNT // 2 - 1)
                suffix_codes = {suffix: code for code, (suffix, _) in enumerate(most_common, 1)}
            codes[:, column, side] = torch.tensor([suffix_codes.get(s, 0) for s in suffixes])
            codes[:, column, 2 + side] = torch.tensor(list(map(len, suffixes))).clamp_max(11)
        codes[:, column, 4] = torch.tensor(lengths).clamp_max(11)
    return neighbors, codes
