"""Writing predictions as CSV, JSON Lines or Parquet."""

import csv
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from embedding_repair.core.config import SubmitConfig
from embedding_repair.core.examples import Array
from embedding_repair.core.task.base import Task
from embedding_repair.core.types import ModelInput
from embedding_repair.core.utils.files import write_atomically
from embedding_repair.core.utils.log import logger
from embedding_repair.data.submission import match_sample_header

Row = Sequence[Any]
# The ids, inputs and model outputs of consecutive rows.
Chunk = tuple[Sequence[str], Sequence[ModelInput], Array]
JSON_LINES, PARQUET = (".jsonl", ".ndjson"), (".parquet", ".pq")
# A number, or a word such as -aB3_x. Neither can call a function or reach outside the sheet.
HARMLESS_WORD = re.compile(r"[+-]?[\d.,]*([eE][+-]?\d+)?%?|[\w-]+")


def write_predictions(
    path: Path,
    task: Task,
    chunks: Iterable[Chunk],
    config: SubmitConfig,
    sample_header: Sequence[str] = (),
) -> None:
    """The suffix of `path` chooses the format."""
    config, matches = match_sample_header(task, config, sample_header)
    types, formula_count = task.decoder.get_columns(config), 0
    columns = {name: types[column] for name, column in matches.items()}
    indices = [list(types).index(column) for column in matches.values()]
    batches: Iterable[list[Row]] = (
        [
            [_round_value(row[index]) for index in indices]
            for row in task.decoder.build_rows(*chunk, config)
        ]
        for chunk in chunks
    )
    with write_atomically(path) as temporary_path:
        if path.suffix.lower() in JSON_LINES:
            _write_json_lines(temporary_path, list(columns), batches)
        elif path.suffix.lower() in PARQUET:
            _write_parquet(temporary_path, columns, batches)
        else:
            formula_count = _write_csv(temporary_path, list(columns), batches)
    if formula_count:
        logger.warning(
            f"{path.name}: a spreadsheet would run {formula_count:,} of the cells as formulas, so "
            "they are written as text, after an apostrophe. `predict` keeps them exact in a .jsonl "
            "or .parquet file."
        )


def check_predictions_file(task: Task, path: Path, sample_header: Sequence[str] = ()) -> str | None:
    """Return why `write_predictions` could not have written `path`, or None if it could."""
    with suppress(OSError, ValueError, TypeError, csv.Error):
        header = _read_column_names(path)
        required = [name for name in header if not name.startswith(("p_", "probabilit"))]
        is_sample = sample_header and header == list(sample_header)
        if (
            is_sample
            or required == list(task.decoder.get_columns(SubmitConfig()))
            or not path.stat().st_size
        ):
            return None
    return "it is not a file of predictions"


def _read_column_names(path: Path) -> list[str]:
    if path.suffix.lower() in PARQUET:
        from pyarrow.parquet import read_schema

        return list(read_schema(path).names)
    with path.open(encoding="utf-8") as file:
        first = file.readline()
    return list(
        json.loads(first) if path.suffix.lower() in JSON_LINES else next(csv.reader([first]))
    )


def _round_value(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_round_value, value)]
    return float(f"{value:.7g}") if isinstance(value, float) else value


def _format_cell(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_format_cell, value))
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def _is_formula(cell: str) -> bool:
    return cell.lstrip().startswith(("=", "+", "-", "@")) and not all(
        map(HARMLESS_WORD.fullmatch, cell.split())
    )


def _write_csv(path: Path, header: list[str], batches: Iterable[list[Row]]) -> int:
    """Return the number of formulas that were written as text."""
    formula_count = 0
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        # Before Python 3.13, the usual writer leaves a lone CR unquoted.
        quoting_writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL)
        rows: Iterable[Row] = chain([header], chain.from_iterable(batches))
        for row in rows:
            cells = [*map(_format_cell, row)]
            for index, cell in enumerate(cells):
                if _is_formula(cell):
                    cells[index] = f"'{cell}"
                    formula_count += 1
            (quoting_writer if "\r" in "".join(cells) else writer).writerow(cells)
    return formula_count


def _write_json_lines(path: Path, header: list[str], batches: Iterable[list[Row]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        for row in chain.from_iterable(batches):
            file.write(json.dumps(dict(zip(header, row, strict=True))) + "\n")


def _write_parquet(path: Path, columns: dict[str, type], batches: Iterable[list[Row]]) -> None:
    import pyarrow
    from pyarrow.parquet import ParquetWriter

    arrow_types: dict[type, Any] = {
        str: pyarrow.string(),
        float: pyarrow.float64(),
        int: pyarrow.int64(),
    }
    arrow_types |= {
        list[str]: pyarrow.list_(arrow_types[str]),
        list[float]: pyarrow.list_(arrow_types[float]),
    }
    schema = pyarrow.schema(
        (name, arrow_types[column_type]) for name, column_type in columns.items()
    )
    with ParquetWriter(path, schema) as writer:
        for rows in filter(None, batches):
            writer.write_table(pyarrow.table([*zip(*rows, strict=True)], schema=schema))
