"""Choosing the device, and the fastest precision that is accurate on it."""

import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch

from embedding_repair.core.config import RuntimeConfig
from embedding_repair.core.runtime.matmul import Int8Matmul, OneDnnMatmul, is_accurate
from embedding_repair.core.utils.errors import RepairError

# The fast matmuls call private operators. The tests have passed on 2.9.1, 2.13.0 and 2.14.1.
TESTED_TORCH_VERSIONS = ("2.9.", "2.13.", "2.14.")
INT8_TOLERANCE, FP32_TOLERANCE = 0.03, 1e-5


def choose_device(config: RuntimeConfig) -> torch.device:
    is_available = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    if config.device == "auto":
        return torch.device(next(filter(is_available.get, is_available)))
    if not is_available[config.device]:
        raise RepairError(f"runtime.device is {config.device}, but torch finds no such device.")
    return torch.device(config.device)


def choose_sparse_device(device: torch.device, required_bytes: int) -> torch.device:
    """Only CUDA speeds up sparse matmuls."""
    has_memory = device.type == "cuda" and required_bytes < torch.cuda.mem_get_info(device)[0]
    return device if has_memory else torch.device("cpu")


def choose_precision(config: RuntimeConfig, *, prefer_floats: bool = False) -> str:
    device = choose_device(config)
    has_int8 = (
        device.type == "cpu"
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    )
    if config.precision == "int8" and not has_int8:
        raise RepairError(
            "runtime.precision=int8 needs runtime.device=cpu and an x86 CPU with AVX2."
        )
    if config.precision == "int8" and not is_accurate(Int8Matmul, INT8_TOLERANCE):
        raise RepairError(
            f"runtime.precision=int8 does not work with torch {torch.__version__}. Use auto."
        )
    if config.precision != "auto":
        return config.precision
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if prefer_floats and device.type == "cpu" and has_native_bf16():
        return "bf16"
    can_use_int8 = has_int8 and _is_tested_torch() and is_accurate(Int8Matmul, INT8_TOLERANCE)
    return "int8" if can_use_int8 else "fp32"


def should_train_in_bf16(config: RuntimeConfig, frozen_precision: str) -> bool:
    """For unfrozen layers, unless the frozen ones are in fp32 by choice or by need."""
    if frozen_precision == "fp32" or config.precision not in ("auto", "bf16"):
        return False
    return frozen_precision == "bf16" or (choose_device(config).type == "cpu" and has_native_bf16())


def has_native_bf16() -> bool:
    """Emulated bf16 is slower than fp32."""
    has_flag = re.search(r"(avx512|amx)_bf16", _read_cpu_info())
    return bool(torch.backends.mkldnn.is_available() and has_flag)


@contextmanager
def allow_bf16_matmul() -> Iterator[None]:
    """Let the CPU round the inputs of fp32 matmuls, which is faster with native bf16."""
    matmul: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    previous, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        yield
    finally:
        matmul.fp32_precision = previous


def should_use_onednn() -> bool:
    """oneDNN is twice as fast as MKL on AMD, where MKL does not use AVX-512."""
    is_amd = "AuthenticAMD" in _read_cpu_info()
    is_faster = is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_faster and _is_tested_torch() and is_accurate(OneDnnMatmul, FP32_TOLERANCE)


def _is_tested_torch() -> bool:
    return str(torch.__version__).startswith(TESTED_TORCH_VERSIONS)


@cache
def _read_cpu_info() -> str:
    path = Path("/proc/cpuinfo")
    return path.read_text() if path.exists() else platform.processor()
