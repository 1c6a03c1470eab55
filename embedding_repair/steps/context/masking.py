"""Masking random tokens, and collecting the hidden states at their positions."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from embedding_repair.core.examples import Batch, Example
from embedding_repair.core.runtime.frozen_model import FrozenModel
from embedding_repair.core.utils.log import track_progress


class TokenMasker:
    """`rates` holds each token's probability of being replaced by `mask_id`."""

    def __init__(
        self, frozen: FrozenModel, depth: int, mask_id: int, rates: Tensor, seed: int
    ) -> None:
        self.frozen, self.depth, self.mask_id = frozen, depth, mask_id
        self.rates, self.generator = rates.to(frozen.device), torch.Generator().manual_seed(seed)

    def mask_batch(self, batch: Batch) -> tuple[Batch, Tensor]:
        """Return the masked batch, and where it is masked."""
        draws = torch.rand(batch.ids.shape, generator=self.generator).to(batch.ids.device)
        is_masked = (draws < self.rates[batch.ids]) & batch.attention_mask
        return replace(batch, ids=batch.ids.masked_fill(is_masked, self.mask_id)), is_masked

    @torch.no_grad()
    def collect_states(
        self, texts: Sequence[Example], token_count: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """For each token of a sample of `texts`, return its state, its id and if it was masked."""
        order = torch.randperm(len(texts), generator=self.generator)
        ends = torch.tensor([len(text.ids) for text in texts])[order].cumsum(0)
        sample, parts = order[: int((ends < token_count).sum()) + 1].tolist(), []
        micro_batches = self.frozen.split_micro_batches(texts, sample)
        for indices in track_progress(micro_batches, "Collecting hidden states"):
            batch = self.frozen.create_batch(texts, indices)
            masked, is_masked = self.mask_batch(batch)
            states = self.frozen.compute_hidden_states(masked, self.depth)
            parts.append(
                [item[batch.attention_mask].cpu() for item in (states, batch.ids, is_masked)]
            )
        states, ids, is_masked = map(torch.cat, zip(*parts, strict=True))
        return states, ids, is_masked
