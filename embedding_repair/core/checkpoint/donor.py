"""A healthy model's tables, aligned by token to the damaged model's. Its network is never built."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from embedding_repair.core.checkpoint.chunks import compute_row_norms, map_chunks, sample_evenly
from embedding_repair.core.checkpoint.damage import TableDamage
from embedding_repair.core.checkpoint.faults import find_faults, find_norm_groups
from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.checkpoint.tables import Table
from embedding_repair.core.checkpoint.vocabulary import Vocabulary
from embedding_repair.core.config import DetectionConfig

# A donor is related if this fraction of the intact rows has this cosine to the donor's rows.
RELATED_FRACTION, RELATED_COSINE = 0.05, 0.8
MIN_SHARED_ROWS = 16


@dataclass(frozen=True)
class AlignedDonorMatrix:
    """`row_indices` maps each of the receiver's token ids to a row of `matrix`, or to -1."""

    matrix: Tensor
    row_indices: Tensor

    def select_available(self, ids: Tensor) -> Tensor:
        return ids[self.row_indices[ids] >= 0]

    def get_rows(self, ids: Tensor) -> Tensor:
        return self.matrix[self.row_indices[ids]].float()

    def compute_cosines(self, matrix: Tensor, ids: Tensor) -> Tensor:
        """Compare rows centered on the donor's mean. Return zeros if the hidden sizes differ."""
        if matrix.shape[1] != self.matrix.shape[1]:
            return torch.zeros(len(ids))
        mean = self.get_rows(sample_evenly(ids)).mean(0)
        return map_chunks(
            lambda chunk: F.cosine_similarity(matrix[chunk] - mean, self.get_rows(chunk) - mean),
            ids,
        )


def is_related(cosines: Tensor) -> bool:
    return float((cosines > RELATED_COSINE).float().mean()) >= RELATED_FRACTION


class Donor:
    def __init__(self, source: ModelSource, receiver_vocabulary: Vocabulary) -> None:
        self._receiver_vocabulary, self._vocabulary = receiver_vocabulary, source.vocabulary
        tables = source.find_embeddings(with_missing_rows=False)
        self._tables = [table for table in tables if table.row_count >= source.vocabulary.base_size]

    def align_matrix(self, table: Table, damage: TableDamage) -> AlignedDonorMatrix | None:
        """Return the healthy rows of the closest table, or None if too few tokens are shared."""

        def rank_table(other: Table) -> tuple[bool, bool]:
            return other.name == table.name, other.is_input == table.is_input

        candidates = [other for other in self._tables if other.is_bias == table.is_bias]
        if not (candidates and damage.matches_tokenizer):
            return None
        token_count = len(self._vocabulary.tokens)
        matrix = max(candidates, key=rank_table).read()[:token_count]
        is_healthy, norms = (
            torch.zeros(token_count + 1, dtype=torch.bool),
            compute_row_norms(matrix),
        )
        is_healthy[: len(matrix)] = norms.isfinite()
        if not table.is_bias:
            (typical_norm, _), *_ = find_norm_groups(norms) or [(0.0, 0)]
            is_healthy[[*find_faults(matrix, norms, typical_norm, DetectionConfig())]] = False
        indices = torch.full((damage.size,), -1)
        indices[: len(self._donor_ids)] = self._donor_ids[: damage.size]
        aligned = AlignedDonorMatrix(matrix, indices.masked_fill(~is_healthy[indices], -1))
        shared_ids = aligned.select_available(damage.intact_ids)
        return aligned if len(shared_ids) >= MIN_SHARED_ROWS else None

    @cached_property
    def _donor_ids(self) -> Tensor:
        """For each of the receiver's tokens, the donor's id with the same spelling, or -1."""
        receiver_keys, donor_keys = (
            list(zip(vocabulary.tokens, vocabulary.spellings, strict=True))
            for vocabulary in (self._receiver_vocabulary, self._vocabulary)
        )
        by_token = {key: token_id for token_id, key in enumerate(donor_keys) if key[0]}
        # Beyond ASCII, some tokenizers store characters where others store bytes.
        by_spelling = {key[1]: i for key, i in by_token.items() if key[1].letters.isascii()}
        ids = [by_token.get(k, by_spelling.get(k[1], -1)) if k[0] else -1 for k in receiver_keys]
        return torch.tensor(ids)
