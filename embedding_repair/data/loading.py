"""The records of a file or a Python iterable, streamed or loaded within the size limits."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from embedding_repair.core.task.encoder import PAIR_KEY
from embedding_repair.core.types import Record
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.data.columns import NAMED, Columns, Row
from embedding_repair.data.data_file import check_size
from embedding_repair.data.records import RecordFile, build_record, scan_ids
from embedding_repair.data.text_formats import match_objects

Item = str | tuple[str, str] | Mapping[str, Any]
Labeled = str | Path | Iterable[str | Path | Mapping[str, Any] | tuple[Item, Any]]
Unlabeled = str | Path | Iterable[Item]


def get_row_ids(records: Iterable[Record]) -> list[str]:
    return [record.id or "" for record in assign_row_ids(records)]


def assign_row_ids(records: Iterable[Record]) -> Iterator[Record]:
    """Give each record without an id its row number, from 0."""
    return (
        record._replace(id=str(n)) if record.id is None else record
        for n, record in enumerate(records)
    )


def get_source_name(source: object, *, labeled: bool) -> str:
    return str(source) if isinstance(source, str | Path) else "train" if labeled else "test"


def load_labeled(source: Labeled, columns: Columns) -> tuple[str, list[Record]]:
    """Return the source's name and its records. It may be a list of files."""
    files = source if isinstance(source, list | tuple) else ()
    if not (files and all(isinstance(file, str | Path) for file in files)):
        return get_source_name(source, labeled=True), load_records(source, columns)
    name, suffix = " and ".join(map(str, files)), " of {.name}" if files[1:] else ""
    pairs = (
        (Path(file), record) for file in map(str, files) for record in load_records(file, columns)
    )
    records = (
        record._replace(location=record.location + suffix.format(path)) for path, record in pairs
    )
    return name, list(_limit_size(name, records, columns))


def stream_records(source: Labeled, columns: Columns, *, writes_ids: bool) -> Iterable[Record]:
    if isinstance(source, str | Path):
        return RecordFile(Path(source).expanduser(), columns, writes_ids=writes_ids)
    name = get_source_name(source, labeled=columns.labeled)
    if hasattr(source, "columns") or isinstance(source, Mapping):
        raise RepairError(f"{name} is a table. Pass its column of texts, zipped with any labels.")
    rows = (_convert_item(name, f"item {n}", item, columns) for n, item in enumerate(source))
    return (build_record(name, row, columns) for row in rows)


def load_records(
    source: Labeled, columns: Columns, *, writes_ids: bool = True, checks_ids: bool = True
) -> list[Record]:
    name = get_source_name(source, labeled=columns.labeled)
    records = [*_limit_size(name, stream_records(source, columns, writes_ids=writes_ids), columns)]
    check_rows(
        name, records if checks_ids else [record._replace(id=None) for record in records[:1]]
    )
    if columns.labeled and not (
        columns.schema.has_words or any(record.text.strip() for record in records)
    ):
        raise RepairError(f"{name}: every text is empty. Is data.text_column the right column?")
    return records


def check_rows(name: Path | str, records: Iterable[Record]) -> int:
    """Count the rows, and refuse an empty file and missing or repeated ids."""
    count, error = scan_ids(lambda: records)
    if error or not count:
        raise RepairError(f"{name}, {error}." if error else f"{name} has no rows.")
    return count


def _limit_size(name: str, records: Iterable[Record], columns: Columns) -> Iterator[Record]:
    byte_count = 0
    for row_count, record in enumerate(records, 1):
        byte_count += len(f"{record.text}{record.label}{record.id}{record.cells or ''}".encode())
        check_size(name, columns.config, byte_count, row_count)
        yield record


def _convert_item(name: str, location: str, item: Any, columns: Columns) -> Row:
    """Return the row of a dict, or of a text or a pair of texts with any label."""
    values, targets = dict[str, Any](), [NAMED + target for target in columns.config.targets or ()]
    match item:
        case Mapping():
            return next(match_objects(name, [(location, dict(item))], columns))
        case (model_input, label) if columns.labeled and np.size(label) == (len(targets) or 1):
            item = model_input
            values = dict(zip(targets, np.ravel(label), strict=False)) or {"label": label}
    match item:
        case str(text):
            values["text"] = text
        case (str(text), str(pair)) if not columns.schema.has_words:
            values |= {"text": text, NAMED + (columns.config.pair_column or PAIR_KEY): pair}
    absent = (spec for role, spec in columns.roles.items() if role not in (*values, "id"))
    if missing := [spec.name for spec in absent if not spec.is_optional]:
        raise RepairError(
            f"{name}, {location} lacks {missing}. Pass a (text, label) pair or a dict."
        )
    return location, values
