"""Replacing a model's frozen linear layers with faster ones, in any architecture."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from embedding_repair.core.examples import Batch
from embedding_repair.core.runtime import hardware
from embedding_repair.core.runtime.matmul import (
    FLOAT_DTYPES,
    FloatMatmul,
    Int8Matmul,
    Matmul,
    OneDnnMatmul,
    apply_frozen_matmul,
)

# Only a layer above the last attention can be needed at the first token alone. Such layers are
# among this many last ones.
TOP_LAYER_COUNT = 12


class LayerCall(NamedTuple):
    layer: nn.Module
    inputs: Tensor
    outputs: Tensor


class FrozenLinear(nn.Module):
    """Computes every token, only the first, or only the flat `positions` while those are set."""

    def __init__(
        self, linear: nn.Linear, precision: str, calibration_inputs: Tensor, first_token_only: bool
    ) -> None:
        super().__init__()
        self.weight, self.bias, self.first_token_only = linear.weight, linear.bias, first_token_only
        self.uses_fp32 = False
        self.positions: Tensor | None = None
        is_unsupported = precision == "int8" and not Int8Matmul.supports(linear.weight)
        self.precision = "fp32" if is_unsupported else precision
        self._matmul = _build_matmul(self.precision, self.weight, self.bias, calibration_inputs)

    def forward(self, inputs: Tensor) -> Tensor:
        if self.first_token_only:
            return self._project(inputs[:, :1]).expand(-1, inputs.shape[1], -1)
        if self.positions is None:
            return self._project(inputs)
        selected = self._project(inputs.flatten(0, 1).index_select(0, self.positions))
        outputs = selected.new_zeros(inputs.shape[:2].numel(), selected.shape[1])
        return outputs.index_copy_(0, self.positions, selected).view(*inputs.shape[:2], -1)

    def _project(self, inputs: Tensor) -> Tensor:
        # Upcast for each call, so that 16-bit weights are never held twice.
        matmul = _build_matmul("fp32", self.weight, self.bias) if self.uses_fp32 else self._matmul
        rows = apply_frozen_matmul(inputs.flatten(0, -2).float(), matmul, self._multiply_gradient)
        return rows.view(*inputs.shape[:-1], -1)

    def _multiply_gradient(self, gradient: Tensor) -> Tensor:
        return self._transposed_matmul(gradient)

    @cached_property
    def _transposed_matmul(self) -> Matmul:
        """Packed on first use, since inference never needs it."""
        return _build_matmul(self.precision, self.weight.T)


def _build_matmul(
    precision: str, weight: Tensor, bias: Tensor | None = None, inputs: Tensor | None = None
) -> Matmul:
    if precision == "int8":
        return Int8Matmul(weight, bias, inputs)
    if precision == "fp32" and weight.is_cpu and hardware.should_use_onednn():
        return OneDnnMatmul(weight, bias)
    return FloatMatmul(weight, bias, FLOAT_DTYPES[precision])


def convert_conv1d(model: nn.Module) -> None:
    """GPT-2 and similar models store their linear layers transposed, as Conv1D."""
    from transformers.pytorch_utils import Conv1D

    for name, layer in list(model.named_modules()):
        if type(layer) is Conv1D:
            linear = nn.Linear(layer.nx, layer.nf, device="meta")
            linear.weight = nn.Parameter(layer.weight.T.contiguous(), requires_grad=False)
            linear.bias = layer.bias
            model.set_submodule(name, linear)


@torch.enable_grad()
def record_calls(
    layers: Iterable[nn.Module], forward: Callable[[], Tensor]
) -> tuple[list[LayerCall], Tensor]:
    """Return each call of `layers` in `forward`, and a scalar that depends on all its outputs."""
    calls: list[LayerCall] = []

    def record_call(layer: nn.Module, args: tuple[Tensor], outputs: Tensor) -> None:
        calls.append(LayerCall(layer, args[0], outputs))

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(record_call))
        return calls, forward().square().sum()


def find_single_position_layers(
    position: int, candidates: list[LayerCall], calls: list[LayerCall], result: Tensor
) -> set[nn.Module]:
    """Return the layers of `candidates` that affect `result` only through `position`.

    A layer that occurs again in `calls` may be needed at other positions then.
    """
    call_counts = Counter(call.layer for call in calls)
    if not (candidates := [call for call in candidates if call_counts[call.layer] == 1]):
        return set()
    gradients = torch.autograd.grad(
        result, [call.outputs for call in candidates], allow_unused=True
    )
    return {
        call.layer
        for call, gradient in zip(candidates, gradients, strict=True)
        if gradient is not None
        and gradient.any(2).any(0).nonzero().flatten().tolist() == [position]
    }


def freeze_linear_layers(
    model: nn.Module, precision: str, batch: Batch, forward: Callable[[], Tensor]
) -> dict[str, nn.Linear]:
    """Replace the layers that are applied to every token, and return the originals by name.

    `forward` computes the outputs for `batch`. A classifier that reads one token needs most of its
    top block at that token only. The gradients show which layers those are.
    """
    names: dict[nn.Module, str] = {
        layer: name
        for name, layer in model.named_modules()
        if type(layer) is nn.Linear and not layer.weight.requires_grad
    }
    calls, result = record_calls(names, forward)
    shapes = [tensor.shape for tensor in (batch.ids, batch.labels) if tensor is not None]
    token_calls = [
        call
        for call in calls
        if call.inputs.dim() == 3 and call.inputs.shape[:2] in shapes and call.outputs.requires_grad
    ]
    first_token_layers = find_single_position_layers(
        0, token_calls[-TOP_LAYER_COUNT:], calls, result
    )
    originals = {}
    for layer, inputs, _ in token_calls:
        if isinstance(layer, nn.Linear) and names[layer] not in originals:
            if layer in first_token_layers:
                rows = inputs[:, 0]
            elif inputs.shape[:2] == batch.ids.shape:
                rows = inputs[batch.attention_mask]
            else:
                rows = inputs.flatten(0, 1)
            first_token_only = layer in first_token_layers and batch.ids.shape[1] > 1
            originals[names[layer]] = layer
            replacement = FrozenLinear(layer, precision, rows.detach(), first_token_only)
            model.set_submodule(names[layer], replacement)
    return originals
