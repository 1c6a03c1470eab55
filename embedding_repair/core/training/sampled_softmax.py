"""A language model's loss over a sample of its vocabulary."""

from collections.abc import Callable

import torch
from torch import Tensor

from embedding_repair.core.examples import IGNORE_INDEX, Batch
from embedding_repair.core.runtime.frozen_model import FrozenModel
from embedding_repair.core.runtime.lm_head import remap_labels
from embedding_repair.core.task.loss import compute_token_losses


def build_sampled_loss(
    model: FrozenModel, probabilities: Tensor, tokens_per_example: float, seed: int
) -> Callable[[Batch], Tensor]:
    """Sample each token by its probability, and correct its logit for that. Labels always join."""
    lm_head, generator = model.lm_head, torch.Generator().manual_seed(seed)
    assert lm_head is not None

    def compute_loss(batch: Batch) -> Tensor:
        assert batch.labels is not None
        label_ids = batch.labels[batch.labels != IGNORE_INDEX].cpu()
        inclusion = probabilities[: len(lm_head.weight)].index_fill(0, label_ids, 1)
        ids = (torch.rand(len(inclusion), generator=generator) < inclusion).nonzero()[:, 0]
        ids, offsets = ids.to(model.device), -inclusion[ids].log().to(model.device)
        with lm_head.restrict_vocabulary(ids, offsets):
            logits = model.run(batch).logits
        losses = compute_token_losses(logits, remap_labels(ids, batch.labels))
        return losses.sum() / tokens_per_example

    return compute_loss
