"""Dropout for the CPU, where torch's own spends a sixth of a step drawing random numbers."""

import numpy as np
import torch
from torch import Tensor, nn

LEVEL_COUNT = 2**16


class FastDropout(nn.Dropout):
    """Takes four decisions from each 64 random bits. Seeded by torch's generator."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and input.is_cpu and 0 < self.p < 1):
            return super().forward(input)
        bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(input.numel() // 4 + 1)
        is_kept = bits.view(np.uint16)[: input.numel()] >= round(self.p * LEVEL_COUNT)
        return input * torch.from_numpy(is_kept * np.float32(1 / (1 - self.p))).view(input.shape)


def replace_dropout(model: nn.Module) -> None:
    for name, module in list(model.named_modules()):
        if type(module) is nn.Dropout:
            model.set_submodule(name, FastDropout(module.p).train(module.training))
