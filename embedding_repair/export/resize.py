"""Extending a stored model's config and tensors for its added tokens."""

from pathlib import Path

from torch import Tensor

from embedding_repair.core.checkpoint.architecture import Shape
from embedding_repair.core.checkpoint.biases import extend_bias, find_short_biases
from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.checkpoint.table_search import resize_config
from embedding_repair.core.checkpoint.tables import Table
from embedding_repair.core.checkpoint.weights import StoredTensor
from embedding_repair.core.utils.files import write_json


def write_config(source: ModelSource, tables: list[Table], directory: Path) -> None:
    """Overwrite the config in `directory` if the vocabulary size changes."""
    config = source.config
    for table in (table for table in tables if table.missing_row_count and not table.is_bias):
        config = resize_config(config, table.stored_row_count, table.row_count)
    if config is not source.config:
        write_json(directory / "config.json", config)


def extend_tensors(
    export: ModelSource, tensors: list[StoredTensor], tables: list[Table]
) -> dict[StoredTensor, Tensor]:
    """Return each of `tensors` that is too short for the config of `export`, with zeros added."""
    lengths = find_short_biases(export, tensors)
    # Custom code derived from BART keeps a bias for its logits as one row too.
    row_counts: dict[Shape, int] = {
        (1, table.stored_row_count): table.row_count for table in tables if table.missing_row_count
    }
    lengths |= {
        tensor: row_counts[tensor.shape]
        for tensor in tensors
        if tensor.shape in row_counts and tensor.name.endswith("bias")
    }
    extended = {bias: extend_bias(bias, length) for bias, length in lengths.items()}
    for table in tables:
        if short_copies := [tensor for tensor in table.copies if tensor.shape[0] < table.row_count]:
            values = table.read().flatten() if table.is_bias else table.read()
            extended |= dict.fromkeys(short_copies, values)
    return extended
