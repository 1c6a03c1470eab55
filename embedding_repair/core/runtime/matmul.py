"""Multiplying by a frozen weight matrix, which can be packed once."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Matmul = Callable[[Tensor], Tensor]
FLOAT_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# The row-wise quantizer appends each row's scale and minimum as two float32 values.
ROW_TRAILER_BYTES = 8
# Below this size, quantizing the inputs costs more than the integer matmul saves.
MIN_INT8_SIZE = 128


def apply_frozen_matmul(inputs: Tensor, forward: Matmul, backward: Matmul) -> Tensor:
    """`backward` multiplies by the transposed weight. No activation is saved."""
    if not (inputs.requires_grad and torch.is_grad_enabled()):
        return forward(inputs)
    outputs: Tensor = _FrozenMatmul.apply(inputs, forward, backward)  # type: ignore[no-untyped-call]
    return outputs


class _FrozenMatmul(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, forward: Matmul, backward: Matmul) -> Tensor:
        context.matmul = backward
        return forward(inputs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.matmul(gradient), None, None


class OneDnnMatmul:
    """Plain fp32, through oneDNN instead of MKL."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight = weight.float().contiguous()
        self.bias = None if bias is None else bias.float()

    def __call__(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(
            inputs, self.weight, self.bias, "none", [], ""
        )
        return outputs


class FloatMatmul:
    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.weight = weight.to(dtype)
        self.bias = None if bias is None else bias.to(dtype)

    def __call__(self, inputs: Tensor) -> Tensor:
        return F.linear(inputs.to(self.weight.dtype), self.weight, self.bias).float()


class Int8Matmul:
    """Integer matmul, with a scale for each token and for each output channel.

    `calibration_inputs` serve twice: to smooth the outlier channels that would use up a token's
    256 levels, and to correct the bias for the mean error of rounding the weights.
    """

    @staticmethod
    def supports(weight: Tensor) -> bool:
        """In both directions. A row's trailer can be read in place only if it is aligned."""
        return all(size >= MIN_INT8_SIZE and size % 4 == 0 for size in weight.shape)

    def __init__(
        self, weight: Tensor, bias: Tensor | None, calibration_inputs: Tensor | None = None
    ) -> None:
        weight, self.input_scale = weight.float(), None
        self.bias = torch.zeros(len(weight)) if bias is None else bias.detach().float()
        if calibration_inputs is None:
            levels = weight.clone(memory_format=torch.contiguous_format)
        else:
            rms = F.normalize(calibration_inputs, dim=1).square().mean(0).sqrt()
            rms = rms.clamp_min(rms.median()).clamp_min(1e-6)
            levels = weight.square()
            self.input_scale = (levels.sum(0).sqrt().clamp_min(1e-6) / rms).sqrt()
            torch.div(weight, self.input_scale, out=levels)
        max_values = torch.maximum(levels.amax(1), -levels.amin(1)).clamp_min(1e-12)
        self.scales = max_values / _find_max_weight_level()
        levels.div_(self.scales[:, None]).round_()
        self.row_sums = levels.sum(1) * self.scales
        if calibration_inputs is not None and self.input_scale is not None:
            mean = calibration_inputs.mean(0)
            self.bias = self.bias + weight @ mean - levels @ (mean * self.input_scale) * self.scales
        # The trailer is multiplied by zero weights, which saves copying the inputs without it.
        padded = torch.zeros(len(weight), weight.shape[1] + ROW_TRAILER_BYTES, dtype=torch.int8)
        padded[:, :-ROW_TRAILER_BYTES] = levels
        self.packed = torch.ops.onednn.qlinear_prepack(padded, None)
        self.zero_points = torch.zeros(len(weight), dtype=torch.long)

    def __call__(self, inputs: Tensor) -> Tensor:
        if self.input_scale is not None:
            inputs = inputs * self.input_scale
        levels = torch.ops.quantized.embedding_bag_byte_prepack(inputs.contiguous())
        as_floats = levels.view(torch.float32)
        scale, minimum = as_floats[:, -2:-1], as_floats[:, -1:]
        outputs = _multiply_integers(levels, self.packed, self.scales, self.zero_points)
        return torch.addcmul(self.bias, outputs, scale, out=outputs).addcmul_(
            minimum, self.row_sums
        )


@cache
def _find_max_weight_level() -> int:
    """Without VNNI, x86 adds pairs of products in 16 bits, which 8-bit weights overflow."""
    weight = torch.full((64, 256), 127, dtype=torch.int8)
    packed = torch.ops.onednn.qlinear_prepack(weight, None)
    inputs = torch.full_like(weight, 255, dtype=torch.uint8)
    sums = _multiply_integers(inputs, packed, torch.ones(64), torch.zeros(64, dtype=torch.long))
    return 127 if sums.eq(256 * 255 * 127).all() else 63


def _multiply_integers(
    inputs: Tensor, packed: Tensor, scales: Tensor, zero_points: Tensor
) -> Tensor:
    outputs: Tensor = torch.ops.onednn.qlinear_pointwise(
        inputs, 1.0, 0, packed, scales, zero_points, None, 1.0, 0, torch.float32, "none", [], "",
    )  # fmt: skip
    return outputs


@cache
def is_accurate(matmul_class: type[OneDnnMatmul | Int8Matmul], tolerance: float) -> bool:
    """Return whether this torch has the private operators of `matmul_class`, as we expect them."""
    generator = torch.Generator().manual_seed(0)
    weight, inputs = torch.randn(2, 40, 136, generator=generator)
    bias = 10 * torch.randn(len(weight), generator=generator)
    expected = F.linear(inputs.double(), weight.double(), bias.double())
    try:
        error = matmul_class(weight, bias)(inputs) - expected
    except (AttributeError, RuntimeError, TypeError):
        return False
    return bool(error.norm() < tolerance * expected.norm())
