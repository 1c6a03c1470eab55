"""Exporting a patched model as a transformers directory."""

from pathlib import Path
from typing import NamedTuple

from embedding_repair.core.checkpoint.contents import list_tree
from embedding_repair.core.checkpoint.directory import DirectorySource, require_directory
from embedding_repair.core.checkpoint.patch import Patch
from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.checkpoint.validation import format_names, validate_checkpoint
from embedding_repair.core.utils.log import logger
from embedding_repair.export.finetuned_writer import FineTunedWriter
from embedding_repair.export.row_writer import RowWriter

MAX_LOGGED_NAMES = 8


class ExportResult(NamedTuple):
    changed_tensors: list[str]
    omitted_files: list[str]


def export_model(source: ModelSource, patch: Patch, directory: Path) -> ExportResult:
    """Write the patched model into the new `directory`, and raise unless it would load."""
    writer = FineTunedWriter() if patch.weights else RowWriter()
    changed_tensors = writer.write(source, patch, directory)
    validate_checkpoint(DirectorySource(f"The export of {source.name}", directory))
    if omitted_files := find_omitted_files(source, directory):
        names = format_names(omitted_files, MAX_LOGGED_NAMES)
        logger.info(f"Omitted from the repaired model: {names}.")
    return ExportResult(changed_tensors, omitted_files)


def find_omitted_files(source: ModelSource, directory: Path) -> list[str]:
    """Return the source's files that `directory` lacks. An absent subdirectory is one entry."""
    source, omitted = require_directory(source), set()
    for name in {*list_tree(source.directory), *source.hub_files}:
        paths = [*reversed(Path(name).parents), Path(name)]
        if absent := next((path for path in paths if not (directory / path).exists()), None):
            omitted.add(absent.as_posix())
    return sorted(omitted)
