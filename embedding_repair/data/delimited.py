"""The rows of CSV and TSV files."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from embedding_repair.core.utils.errors import RepairError
from embedding_repair.data.columns import Columns, Row
from embedding_repair.data.data_file import MAX_CHARACTERS, DataFile
from embedding_repair.data.header import (
    SEARCHED_LINES,
    Header,
    Rows,
    count_columns,
    find_header,
    select_rows,
)

SEPARATORS = "\x1f\t;,|"  # The first stands for none: one column's commas are part of its text.
# The parser would end a row at a CR inside a line, so it gets a surrogate, which no line holds.
INNER_CR, MASKED_CR = re.compile(r"\r(?![\r\n]*\Z)"), "\ud800"
CHUNK_ROWS, MAX_COLUMNS, SPARE_COLUMNS = 512, 16_384, 4
# The C engine pads short rows with "", and merges the rows between stray quotation marks.
AS_STRINGS = {"engine": "python", "dtype": object, "na_filter": False, "skip_blank_lines": False}


class _LineStream(io.TextIOBase):
    def __init__(self, lines: Iterator[str]) -> None:
        self._lines = (INNER_CR.sub(MASKED_CR, line) if "\r" in line else line for line in lines)

    def __iter__(self) -> Any:
        return self._lines


def split_line(line: str, separator: str) -> list[str]:
    """A value whose quotation mark stays open ends in LF."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS + 1))
    line = line.rstrip("\r\n").replace("\r", " ") + "\n"
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))[:MAX_COLUMNS]


def read_delimited(data_file: DataFile, columns: Columns) -> Iterator[Row]:
    head = list(islice(data_file.read_lines(), SEARCHED_LINES))
    splits = {separator: [split_line(line, separator) for line in head] for separator in SEPARATORS}
    header = find_header(data_file, splits, columns)
    options: dict[str, Any] = {"sep": header.separator, "chunksize": CHUNK_ROWS}
    options["names"] = range(len(header.cells) + SPARE_COLUMNS)
    options["skipinitialspace"] = f"{header.separator} " in head[max(header.number - 1, 0)]
    # Many TSV files never quote, so that a text may begin or end with a quotation mark.
    is_tsv = header.separator == "\t" or (len(header.cells) == 1 and data_file.suffix != ".csv")
    has_quotes = is_tsv and any('"' in line for line in data_file.read_lines())
    if has_quotes and not _is_quoted(
        data_file, header, _parse_rows(data_file, header.number, options)
    ):
        options["quoting"] = csv.QUOTE_NONE
    return select_rows(data_file, header, columns, _parse_rows(data_file, header.number, options))


def _parse_rows(data_file: DataFile, skipped_lines: int, options: dict[str, Any]) -> Rows:
    import pandas as pd

    # pandas infers an index from long rows among the first two, so those are empty ones.
    stream = _LineStream(chain("\n\n", islice(data_file.read_lines(), skipped_lines, None)))
    number = skipped_lines - 1
    try:
        for chunk in pd.read_csv(stream, **options, **AS_STRINGS):
            for row in chunk.to_numpy().tolist():
                text = "".join(cells := row if row[-1] is not None else row[: row.index(None)])
                if MASKED_CR in text:
                    cells = [cell.replace(MASKED_CR, "\r") for cell in cells]
                yield number, cells
                number += 1 + text.count("\n")
    except (csv.Error, pd.errors.ParserError) as error:
        if options["chunksize"] > 1:
            # The error discards its chunk and names no line, so continue row by row.
            skipped_lines = max(number - 1, skipped_lines)
            yield from _parse_rows(data_file, skipped_lines, options | {"chunksize": 1})
        cause = "a quotation mark is unmatched" if type(error) is csv.Error else "too many values"
        raise data_file.build_error(number, f"{cause}.") from error


def _is_quoted(data_file: DataFile, header: Header, rows: Rows) -> bool:
    """Return whether quotation marks enclose values. Stray ones would merge rows."""
    multiline_number, is_proven, width = 0, False, count_columns(header.cells)
    try:
        for number, cells in rows:
            if len(lines := header.separator.join(cells).split("\n")) > 1:
                multiline_number = multiline_number or number
                # Merged rows would each be whole, so a line that is not proves real quoting.
                ends = (lines[index].split(header.separator) for index in (0, -1))
                fits = [count_columns(row) <= width <= len(row) for row in (cells, *ends)]
                is_proven |= fits[0] and not all(fits)
    except RepairError as error:
        if isinstance(error.__cause__, csv.Error):
            return False
        raise
    if multiline_number and not is_proven:
        if width > 1:
            advice = "Remove the marks if they are stray, or save the file as CSV."
            raise data_file.build_error(
                multiline_number, f"quotation marks enclose whole rows. {advice}"
            )
        data_file.warn_once(
            f"{data_file.path}, line {multiline_number}: quoted lines are read as one text."
        )
    return True
