"""Token counts and matrix scales, which decide what is trained and how fast."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain

import torch
from torch import Tensor

from embedding_repair.core.checkpoint.chunks import compute_column_std, compute_row_norms
from embedding_repair.core.examples import IGNORE_INDEX, Example

# The RMS of BERT's embedding values, for which learning rates are stated.
BERT_VALUE_RMS = 0.05


def count_tokens(sequences: Iterable[Iterable[int]], vocabulary_size: int) -> Tensor:
    ids = torch.tensor(list(chain.from_iterable(sequences)), dtype=torch.long)
    return ids[ids != IGNORE_INDEX].bincount(minlength=vocabulary_size)


def count_document_frequencies(examples: Sequence[Example], vocabulary_size: int) -> Tensor:
    return count_tokens((set(example.ids) for example in examples), vocabulary_size)


def find_examples_with_tokens(token_ids: Tensor, examples: Sequence[Example]) -> list[int]:
    id_set = set(token_ids.tolist())
    return [index for index, example in enumerate(examples) if not id_set.isdisjoint(example.ids)]


def compute_value_std(matrix: Tensor, intact_ids: Tensor) -> float:
    """Return the median of the columns' standard deviations."""
    return float(compute_column_std(matrix, intact_ids).median())


def compute_scale_to_bert(matrix: Tensor, intact_ids: Tensor) -> float:
    norm = float(compute_row_norms(matrix)[intact_ids].median())
    return norm / math.sqrt(matrix.shape[1]) / BERT_VALUE_RMS


def compute_damping(counts: Tensor, full_step_count: int) -> Tensor:
    """Rare rows take shorter steps, or they would memorize their few texts."""
    return (counts / max(full_step_count, 1)).clamp_max(1).sqrt()
