"""Substituting a few trainable rows for rows of a frozen embedding matrix."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class TrainableTokenEmbedding:
    def __init__(self, model: nn.Module, matrix: Tensor) -> None:
        self.matrix = matrix
        self.substitution: tuple[Tensor, Tensor] | None = None
        # An encoder-decoder reads one matrix through several modules.
        for module in model.modules():
            if isinstance(module, nn.Embedding) and module.weight.data_ptr() == matrix.data_ptr():
                module.register_forward_hook(self._substitute_outputs)

    def build_index_map(self, token_ids: Tensor) -> Tensor:
        """Return, for every token, its index in `token_ids` or -1."""
        index_map = torch.full((len(self.matrix),), -1, device=self.matrix.device)
        index_map[token_ids] = torch.arange(len(token_ids), device=self.matrix.device)
        return index_map

    @contextmanager
    def substitute_rows(self, index_map: Tensor, rows: Tensor) -> Iterator[None]:
        """Look up `rows` instead of the matrix's, so that gradients reach them alone."""
        previous, self.substitution = self.substitution, (index_map, rows)
        try:
            yield
        finally:
            self.substitution = previous

    def get_rows(self, token_ids: Tensor) -> Tensor:
        """Return the rows as the model reads them now."""
        result = self.matrix.index_select(0, token_ids).float()
        if self.substitution is None:
            return result
        index_map, rows = self.substitution
        indices = (index_map[token_ids] >= 0).nonzero()[:, 0]
        return result.index_copy_(0, indices, rows.index_select(0, index_map[token_ids[indices]]))

    def _substitute_outputs(self, module: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
        if self.substitution is None or not len(self.substitution[1]):
            return output.float()
        # No shape here depends on the ids, which a CUDA graph could not replay.
        indices, rows = self.substitution[0][args[0]], self.substitution[1]
        substituted = F.embedding(indices.clamp_min(0), rows) * getattr(module, "embed_scale", 1.0)
        return torch.where(indices[..., None] >= 0, substituted, output.float())
