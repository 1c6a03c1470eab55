"""Temporarily replacing modules' forward methods."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn


@contextmanager
def override_forward(overrides: Iterable[tuple[nn.Module, Callable[..., Any]]]) -> Iterator[None]:
    entries = [(module, vars(module).get("forward"), forward) for module, forward in overrides]
    for module, _, forward in entries:
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, previous, _ in entries:
            del vars(module)["forward"]
            vars(module).update({"forward": previous} if previous else {})


def autocast_trainable_layers(blocks: Sequence[nn.Module]) -> AbstractContextManager[None]:
    """Multiply in bf16. The weights, their gradients and the activations stay in fp32."""

    def forward_bf16(layer: nn.Linear, inputs: Tensor) -> Tensor:
        bias = None if layer.bias is None else layer.bias.bfloat16()
        return F.linear(inputs.bfloat16(), layer.weight.bfloat16(), bias).float()

    layers = [module for block in blocks for module in block.modules() if type(module) is nn.Linear]
    trainable = (layer for layer in layers if layer.weight.requires_grad)
    return override_forward((layer, partial(forward_bf16, layer)) for layer in trainable)
