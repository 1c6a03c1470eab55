"""The interface of the patch writers, and the validation that they share."""

from dataclasses import replace
from pathlib import Path
from typing import Protocol

from embedding_repair.core.checkpoint.patch import Patch
from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.checkpoint.tables import Table
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.core.utils.log import logger


class PatchWriter(Protocol):
    def write(self, source: ModelSource, patch: Patch, directory: Path) -> list[str]:
        """Write `source` with `patch` applied into `directory`, which must not exist yet.

        Return the names of the changed tensors. Raise `RepairError` if `patch` does not fit
        `source`, or if the writer does not support that kind of source.
        """


def resolve_tables(source: ModelSource, patch: Patch) -> tuple[Patch, list[Table]]:
    """Return `patch` keyed by table name, and the tables, extended only if it adds rows."""
    names = {
        tensor.key: tensor.name for tensor in source.list_tensors() if tensor.key != tensor.name
    }
    # Patches of earlier releases name a table by its stored key.
    rows_by_name = {names.get(key, key): rows for key, rows in patch.tables.items()}
    tables = source.find_embeddings(with_missing_rows=False)
    row_counts = {table.name: table.row_count for table in tables}
    if unknown_names := rows_by_name.keys() - row_counts.keys():
        name = min(unknown_names)
        raise RepairError(f"The patch changes {name}, which is not a table of this model.")
    if any(rows and rows.ids.max() >= row_counts[name] for name, rows in rows_by_name.items()):
        tables = source.find_embeddings()
    if names:
        logger.info(f"Removing a wrapper's prefix from {len(names):,} keys.")
    return replace(patch, tables=rows_by_name), tables
