"""A file's rows as texts with their labels and ids, streamed."""

import json
from array import array
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from embedding_repair.core.types import Record
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.core.utils.log import logger
from embedding_repair.data import binary_formats, delimited, text_formats
from embedding_repair.data.columns import FALLBACK_ID, NAMED, TEMPLATE_FIELD, Columns, Row
from embedding_repair.data.data_file import MAX_CHARACTERS, DataFile, is_unicode

READERS: dict[str, Callable[[DataFile, Columns], Iterable[Row]]] = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), delimited.read_delimited),
    **dict.fromkeys((".jsonl", ".ndjson"), text_formats.read_json_lines),
    **dict.fromkeys((".conll", ".bio", ".iob"), text_formats.read_conll),
    **dict.fromkeys((".parquet", ".pq"), binary_formats.read_parquet),
    ".txt": text_formats.read_plain_text,
    ".json": text_formats.read_json,
    ".xlsx": binary_formats.read_workbook,
}


class RecordFile:
    """Each loop reads the file again. `writes_ids` is false if its ids reach no output."""

    def __init__(self, path: Path, columns: Columns, *, writes_ids: bool = True) -> None:
        self._file = DataFile(path, READERS, columns.config.encoding)
        self._columns, self._writes_ids, self._id_role = columns, writes_ids, ""
        self._rows: Iterable[Row] = ()

    def __iter__(self) -> Iterator[Record]:
        for row in self._read_rows():
            self._id_role = self._id_role or self._choose_id_role(row[1])
            yield build_record(self._file.path, row, self._columns, self._id_role)

    def _read_rows(self) -> Iterable[Row]:
        if not isinstance(self._rows, list):  # A slow reader returns a list, which is kept.
            self._rows = READERS[self._file.suffix](self._file, self._columns)
        return self._rows

    def _read_fallback_ids(self) -> Iterator[Record]:
        for location, values in self._read_rows():
            yield Record(location, "", id=_format_value(values.get(FALLBACK_ID)))

    def _choose_id_role(self, roles: Iterable[str]) -> str:
        error = scan_ids(self._read_fallback_ids)[1] if FALLBACK_ID in roles else None
        # A labeled file needs no ids, so only rejected ones are reported.
        is_missing = not (self._columns.labeled or {"id", FALLBACK_ID} & {*roles})
        if self._writes_ids and (error or is_missing):
            cause = f", {error}" if error else " has no id column"
            logger.warning(f"{self._file.path}{cause}, so its rows are numbered from 0.")
        return FALLBACK_ID if FALLBACK_ID in roles and not error else "id"


def _format_value(value: object) -> str:
    return "" if value is None or value != value else str(value)  # NaN is an empty cell.


def build_record(name: object, row: Row, columns: Columns, id_role: str = "id") -> Record:
    (location, values), cells = row, {}
    for role, value in values.items():
        if not (type(value) is str and value.isascii() and len(value) <= MAX_CHARACTERS):
            value = values[role] = _check_value(f"{name}, {location}", role, value, columns)
        if role[0] == NAMED:
            cells[role[1:]] = value
    if template := columns.config.template:
        values["text"] = TEMPLATE_FIELD.sub(
            lambda match: cells.get(match[1], match[0][0]), template
        )
    return Record(location, values.get("text", ""), values.get("label"), values.get(id_role), cells)


def _check_value(location: str, role: str, value: Any, columns: Columns) -> Any:
    """Return `value` as a string, or as it is if `role` takes lists and dicts."""
    if not isinstance(value, list | dict | bytes):
        text = value = _format_value(value)
    elif role in columns.roles and columns.roles[role].is_nested:
        text = json.dumps(value, ensure_ascii=False, default=str)
    else:
        raise RepairError(f"{location}: the {role.lstrip(NAMED)} is not a text.")
    if len(text) > MAX_CHARACTERS:
        raise RepairError(f"{location}: over the limit of {MAX_CHARACTERS:,} characters.")
    if not is_unicode(text):
        raise RepairError(f"{location}: half of a \\u escape pair, as from a cut-off emoji.")
    return value


def scan_ids(read_records: Callable[[], Iterable[Record]]) -> tuple[int, str | None]:
    """Return the row count and the first error. Only hashes are kept, so a repeat is reread."""
    hashes, count, locations = array("q"), 0, dict[str | None, str]()
    for count, record in enumerate(read_records(), 1):
        if record.id is not None:
            if not record.id.strip():
                return count, f"{record.location}: the id is missing"
            hashes.append(hash(record.id))
    ordered = np.sort(np.asarray(hashes))
    repeated = set(ordered[1:][ordered[1:] == ordered[:-1]].tolist())
    for record in (
        (record for record in read_records() if hash(record.id) in repeated) if repeated else ()
    ):
        if first := locations.get(record.id):
            return count, f"{record.location}: the id {record.id!r} is repeated from {first}"
        locations[record.id] = record.location
    return count, None
