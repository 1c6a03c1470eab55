"""Caching the lower blocks' activations while only the top blocks are trained."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from embedding_repair.core.examples import Batch
from embedding_repair.core.runtime.frozen_model import FrozenModel
from embedding_repair.core.runtime.overrides import override_forward

MAX_CACHE_BYTES = 4 << 30


class ActivationCache:
    """A forward pass that runs the lowest `depth` blocks once for each example, without dropout."""

    def __init__(self, model: FrozenModel, depth: int) -> None:
        self.model, self.blocks = model, model.blocks[:depth]
        self.states: dict[int, Tensor] = {}
        self.byte_count = 0
        self.extra_outputs: tuple[Any, ...] | None = None

    def __call__(self, batch: Batch) -> Tensor:
        if all(index in self.states for index in batch.indices):
            parts, length = [self.states[index] for index in batch.indices], batch.ids.shape[1]
            states = torch.cat([F.pad(part, (0, 0, 0, length - part.shape[1])) for part in parts])
        else:
            states = self._compute_states(batch)
            counts = [len(example.lengths or [0]) for example in batch.examples]
            items = zip(
                batch.indices, states.split(counts), batch.attention_mask.split(counts), strict=True
            )
            for index, part, mask in items if self.byte_count < MAX_CACHE_BYTES else ():
                self.states[index] = part[:, : int(mask.sum(1).max())].clone()
                self.byte_count += self.states[index].nbytes
        states = states.float()
        result = states if self.extra_outputs is None else (states, *self.extra_outputs)
        with override_forward((block, lambda *_, **__: result) for block in self.blocks):
            return self.model.forward(batch)

    @torch.no_grad()
    def _compute_states(self, batch: Batch) -> Tensor:
        def record_extra_outputs(_block: nn.Module, _args: Any, result: Any) -> None:
            self.extra_outputs = result[1:] if isinstance(result, tuple) else None

        module, is_training = self.model.model, self.model.model.training
        with self.blocks[-1].register_forward_hook(record_extra_outputs):
            module.eval()
            states = self.model.compute_hidden_states(batch, len(self.blocks))
        module.train(is_training)
        return states if self.model.precision == "fp32" else states.bfloat16()
