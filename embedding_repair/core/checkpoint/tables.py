"""Token-indexed weights: embedding matrices, LM heads and output biases."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from embedding_repair.core.checkpoint.vocabulary import Vocabulary
from embedding_repair.core.checkpoint.weights import StoredTensor

CHUNK_VALUE_COUNT = 2**23


@dataclass(frozen=True)
class Table:
    """One weight that is indexed by token. A tied weight may be stored as several `copies`.

    A tied table is both `is_input` and `is_output`. An output bias is a separate table with
    `hidden_size` 1, whose later copies may be shorter than the first. The last `missing_row_count`
    rows are not stored, because the weight was not resized after tokens were added.
    """

    copies: tuple[StoredTensor, ...]
    is_input: bool = False
    is_output: bool = False
    missing_row_count: int = 0

    @property
    def is_bias(self) -> bool:
        return len(self.copies[0].shape) == 1

    @property
    def name(self) -> str:
        return self.copies[0].name

    @property
    def stored_row_count(self) -> int:
        return self.copies[0].shape[0]

    @property
    def row_count(self) -> int:
        return self.stored_row_count + self.missing_row_count

    @property
    def dtype(self) -> torch.dtype:
        return self.copies[0].read().dtype

    @property
    def hidden_size(self) -> int:
        return 1 if self.is_bias else self.copies[0].shape[1]

    def read(self) -> Tensor:
        """Return the read-only matrix in its stored dtype, with zeros for missing rows."""
        matrix = self.copies[0].read().view(self.stored_row_count, -1)
        padding = self.missing_row_count
        return F.pad(matrix, (0, 0, 0, padding)) if padding else matrix

    def iterate_chunks(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield slices and their stored rows. Mapping each separately releases its pages."""
        step = max(CHUNK_VALUE_COUNT // self.hidden_size, 1)
        for start in range(0, self.stored_row_count, step):
            rows = slice(start, min(start + step, self.stored_row_count))
            yield rows, self.copies[0].read()[rows]

    def extend_to(self, vocabulary: Vocabulary) -> "Table":
        """Count the rows of added tokens as missing, if the table lacks no others."""
        if vocabulary.base_size <= self.row_count < len(vocabulary.tokens):
            return replace(self, missing_row_count=len(vocabulary.tokens) - self.stored_row_count)
        return self


def is_bitwise_equal(first: Tensor, second: Tensor) -> bool:
    """Unlike `torch.equal`, treat identical NaNs as equal."""
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[first.element_size()]
    return first.dtype == second.dtype and torch.equal(first.view(bits), second.view(bits))
