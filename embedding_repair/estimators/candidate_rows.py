"""The part of a large vocabulary that a few broken rows can be estimated from."""

from bisect import bisect_left
from typing import Any

import torch
from torch import Tensor

from embedding_repair.core.checkpoint.chunks import sample_evenly
from embedding_repair.core.checkpoint.damage import TableDamage
from embedding_repair.core.checkpoint.vocabulary import Spelling

# The neighbors on each side of a token, when sorted by prefix, by suffix and by id.
RADII = (24, 12, 4)
# Other tokens' neighborhoods show how spelling works in general.
EXTRA_ANCHOR_COUNT = 128


def list_substrings(word: str) -> set[str]:
    return {word[start:end] for end in range(len(word) + 1) for start in range(end)}


def select_candidate_rows(spellings: list[Spelling], damage: TableDamage) -> Tensor:
    """Return the sorted ids of the broken rows and their intact neighbors, or else all ids."""
    intact_ids, broken_ids = damage.intact_ids.tolist(), damage.ids.tolist()
    anchors = broken_ids + sample_evenly(damage.intact_ids, EXTRA_ANCHOR_COUNT).tolist()
    # A subset is worthwhile only if it is under a third of the rows.
    if 3 * len(anchors) * 2 * sum(RADII) > len(intact_ids):
        return torch.arange(len(spellings))
    words, selected = [spelling.letters.lower() for spelling in spellings], set(broken_ids)
    sort_keys: list[list[Any]] = [words, [word[::-1] for word in words], [*range(len(words))]]
    for keys, radius in zip(sort_keys, RADII, strict=True):
        order = sorted(intact_ids, key=keys.__getitem__)
        for token_id in anchors:
            index = bisect_left(order, keys[token_id], key=keys.__getitem__)
            selected.update(order[max(index - radius, 0) : index + radius])
    substrings = {part for token_id in broken_ids for part in list_substrings(words[token_id])}
    selected.update(token_id for token_id in intact_ids if words[token_id] in substrings)
    return torch.tensor(sorted(selected))
