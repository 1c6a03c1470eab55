"""Zeroing rows of a healthy model, for benchmarks and exercises."""

import random
from pathlib import Path

import torch

from embedding_repair.core.checkpoint.patch import Patch, Rows
from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.core.utils.files import write_json
from embedding_repair.export.destination import digest_directory
from embedding_repair.export.model import find_omitted_files
from embedding_repair.export.row_writer import RowWriter

RECORD_NAME = "damage.json"


def write_damaged_model(
    source: ModelSource,
    directory: Path,
    *,
    fraction: float,
    seed: int,
    break_special: bool,
    tables: str = "input",
) -> list[int]:
    """Zero a random `fraction` of the rows, and return their ids.

    The boundary tokens are all zeroed if `break_special`, and otherwise none of them is.
    """
    if not 0 <= fraction <= 1:
        raise RepairError(f"share must be from 0 to 1, got {fraction}.")
    vocabulary, all_tables = source.vocabulary, source.find_embeddings(with_missing_rows=False)
    outputs = [table for table in all_tables if table.is_output or table.is_bias]
    if not (
        selected_tables := {"input": all_tables[:1], "output": outputs, "all": all_tables}.get(
            tables
        )
    ):
        raise RepairError(f"{source.name} has no {tables!r} tables. Choose input, output or all.")
    size = min(len(vocabulary.tokens), *(table.row_count for table in selected_tables))
    sampled_ids = set(random.Random(seed).sample(range(size), int(fraction * size)))
    boundaries = set(vocabulary.sequences.boundary_ids)
    ids = sorted(
        sampled_ids | boundaries if break_special and fraction else sampled_ids - boundaries
    )
    zeros = {
        table.name: Rows(torch.tensor(ids), torch.zeros(len(ids), table.hidden_size))
        for table in selected_tables
    }
    RowWriter().write(source, Patch(zeros if ids else {}), directory)
    record = {
        "files": digest_directory(directory),
        "files_left_out": find_omitted_files(source, directory),
    }
    write_json(directory / RECORD_NAME, {"share": fraction, "seed": seed, **record, "zeroed": ids})
    return ids
