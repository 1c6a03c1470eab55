"""A repair as data: for each table, token ids and their new rows, and any fine-tuned weights."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.core.utils.files import write_atomically
from embedding_repair.core.utils.log import logger

FORMAT_VERSION = 3
METADATA_KEY, WEIGHT_PREFIX = "embedding_repair", "weights."
# Trained or estimated values never end in this many exact zeros.
ZERO_TAIL_LENGTH = 8


@dataclass(frozen=True, eq=False)
class Rows:
    ids: Tensor
    values: Tensor

    def __len__(self) -> int:
        return len(self.ids)

    def merge(self, other: "Rows") -> "Rows":
        """Return the union of the rows. `other` wins where the ids overlap."""
        ids = torch.cat([self.ids, other.ids]).unique()
        dtype = torch.promote_types(self.values.dtype, other.values.dtype)
        values = self.values.new_empty((len(ids), *self.values.shape[1:]), dtype=dtype)
        for rows in (self, other):
            values.index_copy_(0, torch.searchsorted(ids, rows.ids), rows.values.to(dtype))
        return Rows(ids, values)

    def write_into(self, matrix: Tensor) -> None:
        matrix.view(len(matrix), -1)[self.ids.to(matrix.device)] = self.values.to(
            matrix.device, matrix.dtype
        )


@dataclass(frozen=True, eq=False)
class Patch:
    """`tables` is keyed by table name. `head` is the serialized task of a new head."""

    tables: dict[str, Rows] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)
    head: dict[str, Any] | None = None

    def __len__(self) -> int:
        return sum(map(len, self.tables.values()))

    def __bool__(self) -> bool:
        return bool(len(self) or self.weights or self.head)

    def merge(self, other: "Patch") -> "Patch":
        tables = dict(self.tables)
        for name, rows in other.tables.items():
            tables[name] = tables[name].merge(rows) if name in tables else rows
        return Patch(tables, self.weights | other.weights, other.head or self.head)

    def save(self, path: Path, source: ModelSource) -> None:
        # One key, since safetensors writes several in random order and DVC would see a change.
        header: dict[str, object] = {
            "format_version": FORMAT_VERSION,
            "fits": source.fingerprint,
            "vocabulary_size": len(source.vocabulary.ids),
            "vocabulary_fingerprint": source.vocabulary.fingerprint,
            "tables": list(self.tables),
        }
        if self.head:
            header["head"] = self.head
        tensors = {"ids": torch.empty(0, dtype=torch.long), "rows": torch.empty(0, 0)}
        for index, rows in enumerate(self.tables.values()):
            tensors |= {
                _format_key("ids", index): rows.ids.clone(),
                _format_key("rows", index): rows.values,
            }
        tensors |= {WEIGHT_PREFIX + name: weight for name, weight in self.weights.items()}
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        header["checksum"] = _compute_checksum(header, tensors)
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(save(tensors, {METADATA_KEY: json.dumps(header)}))

    @classmethod
    def load(cls, path: Path, source: ModelSource) -> "Patch":
        """Raise unless the file is intact and was made for these weights and this vocabulary."""
        try:
            header, tensors = _read_file(path)
            _check_model(header, path, source)
            if header["format_version"] == 1:
                header["tables"] = [_find_format_1_table(source)]
            tables = {
                name: Rows(tensors[_format_key("ids", index)], tensors[_format_key("rows", index)])
                for index, name in enumerate(header["tables"])
            }
        except (SafetensorError, KeyError, ValueError, TypeError) as error:
            raise RepairError(
                f"{path} is truncated, corrupt or not a row patch: {error}"
            ) from error
        weights = {
            name.removeprefix(WEIGHT_PREFIX): tensor
            for name, tensor in tensors.items()
            if name.startswith(WEIGHT_PREFIX)
        }
        patch = cls(
            {name: rows for name, rows in tables.items() if rows}, weights, header.get("head")
        )
        if "checksum" not in header:
            _check_zeroed_tail(patch, path, source)
        return patch


def _format_key(prefix: str, index: int) -> str:
    return f"{prefix}.{index}" if index else prefix


def _compute_checksum(header: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    names = sorted(tensors)
    layout = [(name, str(tensors[name].dtype), tensors[name].shape) for name in names]
    fields = {key: value for key, value in header.items() if key != "checksum"}
    digest = hashlib.sha256(json.dumps([fields, layout]).encode())
    for name in names:
        if tensors[name].numel():
            digest.update(tensors[name].detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _read_file(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    with safe_open(path, "pt") as file:
        if METADATA_KEY not in (metadata := file.metadata() or {}):
            raise RepairError(f"{path} is not a row patch: it has no {METADATA_KEY} metadata.")
        header, names = json.loads(metadata[METADATA_KEY]), file.keys()
        tensors = {name: file.get_tensor(name).clone() for name in names}
    if (version := header["format_version"]) > FORMAT_VERSION:
        raise RepairError(
            f"{path} has patch format {version}, and this release reads up to "
            f"format {FORMAT_VERSION}. Upgrade embedding-repair."
        )
    # The version number may itself be corrupt.
    has_checksum = version >= 3 or "checksum" in header
    if has_checksum and header.get("checksum") != _compute_checksum(header, tensors):
        raise RepairError(f"{path} is corrupt: its checksum does not match. Copy it again.")
    return header, tensors


def _check_model(header: dict[str, Any], path: Path, source: ModelSource) -> None:
    if header["fits"] != source.fingerprint:
        raise RepairError(f"{path} was made for other weights than those of {source.name}.")
    if header["format_version"] < 3:
        return
    if header["vocabulary_fingerprint"] != source.vocabulary.fingerprint:
        expected, actual = header["vocabulary_size"], len(source.vocabulary.ids)
        difference = (
            f"both have {actual:,} tokens, but the tokens or their ids differ"
            if actual == expected
            else f"expected {expected:,} tokens, got {actual:,}"
        )
        raise RepairError(
            f"{path} was made for another tokenizer than that of {source.name}: {difference}."
        )


def _check_zeroed_tail(patch: Patch, path: Path, source: ModelSource) -> None:
    """Detect an interrupted copy of a format 1 or 2 patch, which has no checksum."""
    # A bias may be all zeros.
    tensors = {name: weight for name, weight in patch.weights.items() if weight.dim() > 1}
    tensors = {name: tensors[name] for name in sorted(tensors)[-1:]}
    for table in source.find_embeddings():
        rows, matrix = patch.tables.get(table.name), table.read()
        if not rows or rows.ids.max() >= table.row_count or not matrix[:, -1].any():
            continue
        # The recipe `zeros` writes zeros over missing and non-finite rows, and over no others.
        is_finite = matrix[rows.ids].float().square().sum(1).isfinite()
        is_cleared = ~rows.values.any(1) & (~is_finite | (rows.ids >= table.stored_row_count))
        tensors[table.name] = rows.values[~is_cleared]
        if is_cleared[-1] and not is_cleared.all():
            logger.warning(
                f"{path} has no checksum and ends {table.name} with zero rows. It may be corrupt."
            )
    for name, tensor in tensors.items():
        if tensor.numel() and not tensor.flatten()[-ZERO_TAIL_LENGTH:].any():
            raise RepairError(f"{path} is corrupt: {name} ends in zeros. Copy it again.")


def _find_format_1_table(source: ModelSource) -> str:
    """Return the input table with the most rows, preferring one that is not a decoder's."""
    tables = sorted(
        (table for table in source.find_embeddings(with_missing_rows=False) if table.is_input),
        key=lambda table: table.name,
    )
    return max(tables, key=lambda table: (table.row_count, "decoder" not in table.name)).name
