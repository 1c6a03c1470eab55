"""Distinguishing a table's header from a title above it and from its data rows."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from embedding_repair.core.config import DataConfig
from embedding_repair.core.types import normalize_name
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.data.columns import Columns, Row
from embedding_repair.data.data_file import DataFile

SEARCHED_LINES = 50
Splits = Mapping[str, list[list[str]]]  # A file's first lines, as each separator splits them.
Rows = Iterable[tuple[int, list[str]]]  # The cells of each, after its line number.


class Header(NamedTuple):
    number: int  # Of its line, from 1; 0 in a file without a header.
    separator: str
    cells: list[str]
    score: int = 1


def count_columns(cells: list[str]) -> int:
    return max((index for index, cell in enumerate(cells, 1) if cell.strip()), default=0)


def find_header(data_file: DataFile, splits: Splits, columns: Columns) -> Header:
    """Return the first filled line, unless it is a title above a line that names more columns."""
    text_name, header = normalize_name(next(iter(columns.roles.values())).name), None
    widths = {separator: [*map(count_columns, rows)] for separator, rows in splits.items()}
    if text_name.isdecimal() and any(int(text_name) < n for row in widths.values() for n in row):
        return _number_columns(data_file, splits)

    def score_line(number: int, separator: str) -> Header:
        cells = splits[separator][number - 1]
        score, names = columns.count_roles(cells), [*map(normalize_name, cells)]
        # One word such as "comment" beside a number is a value.
        is_data = score == 1 and any(map(str.isdecimal, names)) and text_name not in names
        return Header(number, separator, cells, 0 if is_data else score)

    for number in range(1, len(max(splits.values())) + 1):
        candidates = [score_line(number, separator) for separator in splits]
        line = max(candidates, key=lambda candidate: (candidate.score, len(candidate.cells)))
        *above, width = widths[line.separator][:number]
        if not (header and line.score):
            header = header or (line if width else None)
            continue
        names = [normalize_name(cell) for cell in line.cells if cell.strip()]
        is_specific = len(names) > 1 or text_name in names
        is_recognized = is_specific and all(columns.count_roles([name]) for name in names)
        is_separated = not above[-1] and any(widths[line.separator][number : number + 1])
        if header.score:
            preceding = splits[header.separator][header.number - 1 : number - 1]
            if any("\n" in cell for cells in preceding for cell in cells):
                break  # The line may be part of a quoted text.
            is_wider = width > count_columns(header.cells) and width not in above
            is_better = line.score > header.score
            if not (
                is_better or is_separated
                if is_wider
                else is_better and is_separated and is_recognized
            ):
                continue
            if number > header.number + 1 and not is_separated:
                cause = f"lines {header.number} and {number} could each be the header"
                raise RepairError(f"{data_file.path}: {cause}. Put an empty line under any title.")
        header = line if width not in above or is_separated or is_recognized else header
    if not header:
        raise RepairError(f"{data_file.path} is empty, or its first {SEARCHED_LINES} lines are.")
    if not header.score:
        cause = (
            f"no header with the column {text_name!r}: {[cell[:30] for cell in header.cells[:12]]}"
        )
        advice = "Set data.text_column to the column's name or, without a header, its index from 0."
        raise data_file.build_error(header.number, f"{cause}. {advice}")
    if any(widths[header.separator][: header.number - 1]):
        data_file.warn_once(
            f"{data_file.path}, line {header.number} is the header; the title is skipped."
        )
    return header


def _number_columns(data_file: DataFile, splits: Splits) -> Header:
    """Name the columns by index, unless the first row is pandas' 0,1,... or has default names."""
    separator = max(
        splits, key=lambda candidate: sum(len(cells) > 1 for cells in splits[candidate])
    )
    number, cells = next(row for row in enumerate(splits[separator], 1) if count_columns(row[1]))
    indices, names = [*map(str, range(len(cells)))], [*map(normalize_name, cells)]
    has_names = {"id", "text"} & {*names} or Columns(DataConfig(), True).count_roles(cells) > 1
    if has_names or names in (indices, ["", *indices[:-1]]):
        data_file.warn_once(f"{data_file.path}, line {number} is read as the header, not as a row.")
        return Header(number, separator, cells)
    data_file.warn_once(
        f"{data_file.path} is read without a header: line {number} is its first row."
    )
    return Header(0, separator, indices)


def select_rows(data_file: DataFile, header: Header, columns: Columns, rows: Rows) -> Iterator[Row]:
    indices = columns.match(header.cells, f"{data_file.path}, line {header.number or 1}").items()
    width, has_unnamed = count_columns(header.cells), False
    repeated = header.cells[:width] if header.number and width > 1 else None
    if "" in header.cells[1:width]:
        data_file.warn_once(f"{data_file.path}: unnamed columns are ignored.")
    for number, cells in rows:
        # In a file of one column, a quoted empty cell is an empty text.
        if not "".join(cells).strip() and (len(header.cells) > 1 or cells != [""]):
            continue
        if cells[:width] == repeated:
            data_file.warn_once(f"{data_file.path}: rows that repeat the header are skipped.")
            continue
        if len(cells) != width:
            # In a workbook, which has no separator, extra values are unnamed columns.
            is_long = header.separator and "".join(cells[len(header.cells) :]).strip()
            if is_long or len(cells) < width:
                cause = f"{len(cells)} values under a header of {width}"
                raise data_file.build_error(
                    number, f"{cause}. Check separators and quotation marks."
                )
            if not has_unnamed and (has_unnamed := any(cells[width:])):
                data_file.warn_once(
                    f"{data_file.path}, line {number}: unnamed columns are ignored."
                )
        yield f"line {number}", {role: cells[index] for role, index in indices}
