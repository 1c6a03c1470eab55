"""The rows of Parquet files and workbooks, through pandas' engines, which can stream them."""

import warnings
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any
from zipfile import ZipFile

from embedding_repair.core.utils.errors import RepairError
from embedding_repair.data.columns import Columns, Row
from embedding_repair.data.data_file import DataFile, check_size
from embedding_repair.data.header import SEARCHED_LINES, find_header, select_rows

BATCH_ROWS = 128


def read_parquet(data_file: DataFile, columns: Columns) -> Iterator[Row]:
    from pyarrow.parquet import ParquetFile

    with data_file.open_binary() as stream:
        file = ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        stored, index_name, index = file.schema_arrow.names, "", range(0)
        match (file.schema_arrow.pandas_metadata or {}).get("index_columns"):
            case [{"name": name, "start": start, "stop": stop, "step": step}]:
                index_name, index = str(name or "__index_level_0__"), range(start, stop, step)
            case [str(name)]:
                index_name = name
        # Other tools keep a range index's metadata when they drop rows.
        has_range = index and len(index) == file.metadata.num_rows and index_name not in stored
        header = [*stored, index_name] if has_range else stored
        indices = columns.match(header, str(data_file.path), index_name)
        names = {role: header[column] for role, column in indices.items()}
        selected = [name for name in stored if name in names.values()]
        batches = file.iter_batches(BATCH_ROWS, columns=selected, use_threads=False)
        for number, row in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches)):
            values = {
                role: row[name] if name in row else index[number] for role, name in names.items()
            }
            if len(values) == 1 or any(value is not None for value in values.values()):
                yield f"row {number + 1}", values


def read_workbook(data_file: DataFile, columns: Columns) -> list[Row]:
    from openpyxl import load_workbook

    # openpyxl warns about styles and other parts that are not read.
    with data_file.open_binary() as file, warnings.catch_warnings(action="ignore"):
        check_size(
            data_file.path, columns.config, sum(entry.file_size for entry in ZipFile(file).filelist)
        )
        # A text such as "=D" may be stored as a formula without a result, so read both.
        books = [load_workbook(file, read_only=True, data_only=flag) for flag in (True, False)]
        pairs = zip(*(book.worksheets for book in books), strict=True)
        sheets = {pair[0].title: pair for pair in pairs if any(map(any, _read_cells(*pair)))}
        if len(sheets) > 1:
            cause = f"the sheets {[*sheets]} could each contain the texts"
            raise RepairError(f"{data_file.path}: {cause}. Save the right one as a separate file.")
        rows = chain.from_iterable(_read_cells(*pair) for pair in sheets.values())
        header = find_header(data_file, {"": (head := [*islice(rows, SEARCHED_LINES)])}, columns)
        numbered = islice(enumerate(chain(head, rows), 1), header.number, None)
        padded = (
            (n, row + [""] * (len(header.cells) - len(row))) for n, row in numbered if any(row)
        )
        return list(select_rows(data_file, header, columns, padded))


def _read_cells(results: Any, formulas: Any) -> Iterator[list[str]]:
    """pandas.read_excel drops the text #N/A, and cannot tell an empty result from none."""
    from openpyxl.utils.escape import unescape

    def format_cell(result: Any, formula: object) -> str:
        value = formula if result.value is None and result.data_type != "str" else result.value
        text = "" if value is None else unescape(str(value))
        return text.removesuffix(".0") if isinstance(value, float) else text

    for sheet in (results, formulas):
        sheet.reset_dimensions()  # Some writers misstate the size, which would cut rows off.
    return ([*map(format_cell, *row)] for row in zip(results.rows, formulas.values, strict=True))
