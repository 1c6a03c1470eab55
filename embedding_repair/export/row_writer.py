"""Writing a row patch into a copy of the source files. All other bytes stay the same."""

from pathlib import Path

from embedding_repair.core.checkpoint.contents import copy_files
from embedding_repair.core.checkpoint.directory import DirectorySource, require_directory
from embedding_repair.core.checkpoint.patch import Patch, Rows
from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.checkpoint.tables import Table
from embedding_repair.core.checkpoint.weights import StoredTensor
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.core.utils.log import logger
from embedding_repair.export.resize import extend_tensors, write_config
from embedding_repair.export.weights import update_shard_index, write_weight_file
from embedding_repair.export.writer import PatchWriter, resolve_tables


class RowWriter(PatchWriter):
    def write(self, source: ModelSource, patch: Patch, directory: Path) -> list[str]:
        source = require_directory(source)
        (patch, tables), tensors = resolve_tables(source, patch), source.list_tensors()
        changes: dict[StoredTensor, Rows] = {}
        for table in tables:
            if table.name in patch.tables:
                changes |= dict.fromkeys(table.copies, _cast_rows(patch.tables[table.name], table))
        directory.mkdir(parents=True)
        weight_names = {file.name for file in source.weight_files}
        copy_files(sorted({*source.model_files} - weight_names), source.directory, directory)
        write_config(source, tables, directory)
        if extended := extend_tensors(DirectorySource(source.name, directory), tensors, tables):
            names = ", ".join(tensor.name for tensor in extended)
            logger.info(f"Extending to the vocabulary size: {names}.")
        for file in source.weight_files:
            write_weight_file(file, directory / file.name, tensors, extended, changes)
        update_shard_index(directory, tensors, extended)
        return [tensor.name for tensor in {**changes, **extended}]


def _cast_rows(rows: Rows, table: Table) -> Rows:
    values, ids, size = rows.values.to(table.dtype), rows.ids, table.hidden_size
    if values.shape != (len(rows), size) or ids.min() < 0 or ids.max() >= table.row_count:
        shape = f"{table.row_count} by {size}"
        raise RepairError(f"The patch does not fit {table.name}, which is {shape}.")
    if not values.isfinite().all():
        raise RepairError(f"The patch contains values that are not finite in {values.dtype}.")
    return Rows(ids, values)
