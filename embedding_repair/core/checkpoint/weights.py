"""Reading single tensors from a checkpoint without building the model."""

import pickle
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from zipfile import is_zipfile

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from embedding_repair.core.checkpoint.contents import (
    PRIVATE_WRAPPERS,
    TRAINING_ADVICE,
    remove_wrappers,
)
from embedding_repair.core.utils.errors import RepairError, get_first_line


@dataclass(frozen=True)
class StoredTensor:
    """`key` is the tensor's key in `file`, and `name` that key without any wrapper's prefix."""

    file: Path
    key: str
    name: str
    shape: tuple[int, ...]

    def read(self) -> Tensor:
        """Return the read-only tensor, which is memory-mapped and so loaded only when used."""
        if self.file.suffix != ".safetensors":
            return read_pickle(self.file)[self.key]
        with safe_open(self.file, "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(self.key)
        return tensor


def list_stored_tensors(
    files: list[Path], has_custom_code: Callable[[], bool]
) -> list[StoredTensor]:
    shapes = {file: _read_shapes(file, _get_file_version(file)) for file in files}
    names = {key: remove_wrappers(key) for keys in shapes.values() for key in keys}
    if any(key != name for key, name in names.items()) and has_custom_code():
        names = {key: remove_wrappers(key, PRIVATE_WRAPPERS) for key in names}
    # Keys that differ only in their wrappers are ambiguous, and stay as they are.
    counts = Counter(names.values())
    return [
        StoredTensor(file, key, names[key] if counts[names[key]] == 1 else key, shape)
        for file in shapes
        for key, shape in shapes[file].items()
    ]


def read_state_dict(tensors: list[StoredTensor]) -> dict[str, Tensor]:
    """Return copy-on-write mappings by name, which the caller may modify."""
    files = {
        file: load_file(file) if file.suffix == ".safetensors" else _load_pickle(file, "cpu")
        for file in {tensor.file for tensor in tensors}
    }
    return {tensor.name: files[tensor.file][tensor.key] for tensor in tensors}


def read_pickle(file: Path) -> dict[str, Tensor]:
    return _load_cached_pickle(file, _get_file_version(file))


def _get_file_version(file: Path) -> tuple[int, ...]:
    """Return a cache key that changes with the file."""
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@lru_cache(maxsize=1024)
def _read_shapes(file: Path, _version: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    if file.suffix != ".safetensors":
        # Only the zip format can be listed without reading its data.
        state_dict = _load_pickle(file, "meta") if is_zipfile(file) else read_pickle(file)
        return {name: tuple(value.shape) for name, value in state_dict.items()}
    try:
        with safe_open(file, "pt") as tensors:
            names = tensors.keys()
            return {name: tuple(tensors.get_slice(name).get_shape()) for name in names}
    except SafetensorError as error:
        raise RepairError(f"{file} is truncated or corrupt: {get_first_line(error)}") from error


@lru_cache(maxsize=1)
def _load_cached_pickle(file: Path, _version: tuple[int, ...]) -> dict[str, Tensor]:
    """A pickle can only be loaded in full, but its tensors are requested one at a time."""
    return _load_pickle(file, "cpu")


def _load_pickle(file: Path, device: str) -> dict[str, Tensor]:
    try:
        is_mapped = device == "cpu" and is_zipfile(file)
        content = torch.load(file, device, weights_only=True, mmap=is_mapped)
    except (MemoryError, PermissionError):
        raise
    except pickle.UnpicklingError as error:
        raise RepairError(
            f"{file} is corrupt or contains more than tensors, so it is not safe to load. If it "
            f"is a training checkpoint: {TRAINING_ADVICE}"
        ) from error
    except Exception as error:  # The exception depends on where the file is truncated.
        raise RepairError(f"{file} is truncated or corrupt. Copy or download it again.") from error
    if not isinstance(content, dict) or not all(map(torch.is_tensor, content.values())):
        raise RepairError(f"{file} is a training checkpoint, not plain weights. {TRAINING_ADVICE}")
    return content
