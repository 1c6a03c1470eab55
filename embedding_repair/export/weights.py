"""Copying weight files, with keys renamed, tensors extended and rows overwritten."""

import copy
import json
import shutil
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from embedding_repair.core.checkpoint.patch import Rows
from embedding_repair.core.checkpoint.weights import StoredTensor, read_pickle, read_state_dict
from embedding_repair.core.utils.files import read_json, write_json


def write_weight_file(
    source: Path,
    target: Path,
    tensors: list[StoredTensor],
    extended: dict[StoredTensor, Tensor],
    changes: dict[StoredTensor, Rows],
) -> None:
    """Write those of `tensors` that are in `source`. The other arguments may cover any file."""
    tensors = [tensor for tensor in tensors if tensor.file == source]
    replacements = {tensor.name: extended[tensor] for tensor in tensors if tensor in extended}
    rows = {tensor.name: changes[tensor] for tensor in tensors if tensor in changes}
    keeps_layout = not replacements and all(tensor.key == tensor.name for tensor in tensors)
    if source.suffix != ".safetensors" and (rows or not keeps_layout):
        _write_pickle(source, target, tensors, replacements, rows)
        return
    if keeps_layout:
        shutil.copyfile(source, target)
    else:
        with safe_open(source, "pt") as file:
            metadata = file.metadata()
        # The format refuses tensors that share their memory.
        clones = {name: values.clone() for name, values in replacements.items()}
        save_file(read_state_dict(tensors) | clones, target, metadata)
    if rows:
        _overwrite_rows(target, rows)


def update_shard_index(
    directory: Path, tensors: list[StoredTensor], extended: dict[StoredTensor, Tensor]
) -> None:
    names = {tensor.key: tensor.name for tensor in tensors if tensor.key != tensor.name}
    for path in directory.glob("*.index.json") if names or extended else ():
        index = read_json(path)
        weight_map = {names.get(key, key): file for key, file in index["weight_map"].items()}
        size = sum(
            (extended[tensor] if tensor in extended else tensor.read()).nbytes for tensor in tensors
        )
        write_json(path, index | {"metadata": {"total_size": size}, "weight_map": weight_map})


def _overwrite_rows(target: Path, changes: dict[str, Rows]) -> None:
    """Write the rows at the offsets in the safetensors header, and leave all other bytes."""
    with target.open("r+b") as stream:
        header_size = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(header_size))
        for name, rows in changes.items():
            start = 8 + header_size + header[name]["data_offsets"][0]
            as_bytes = rows.values.contiguous().view(torch.uint8).numpy()
            for token_id, row in zip(rows.ids.tolist(), as_bytes, strict=True):
                stream.seek(start + token_id * len(row))
                stream.write(row.tobytes())


def _write_pickle(
    source: Path,
    target: Path,
    tensors: list[StoredTensor],
    replacements: dict[str, Tensor],
    changes: dict[str, Rows],
) -> None:
    """Only the source is ever mapped, as Windows cannot replace or move a mapped file."""
    state_dict = copy.copy(read_pickle(source))
    state_dict.update({tensor.name: state_dict.pop(tensor.key) for tensor in tensors})
    state_dict.update(replacements)
    # Copied together, tensors that share their memory go on sharing it.
    state_dict.update(copy.deepcopy({name: state_dict[name] for name in changes}))
    for name, rows in changes.items():
        rows.write_into(state_dict[name].data)
    with target.open("wb") as stream:
        torch.save(state_dict, stream)
