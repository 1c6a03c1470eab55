"""The rows of text files that are not delimited tables: plain text, CoNLL and JSON."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from typing import Any

from embedding_repair.core.utils.errors import RepairError, get_first_line
from embedding_repair.data.columns import Columns, Row
from embedding_repair.data.data_file import DataFile, check_size, get_max_megabytes

# A comment is set off by a space, and a hashtag or a lone # before its tag is not one.
CONLL_COMMENT = re.compile(r"-DOCSTART-|# (\S+ ?[=:]|id\b)")
MAX_SENTENCE_WORDS = 50_000
# Numbers keep their spelling. pandas.read_json turns the id 7 into 7.0 beside a null.
JSON_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)
JSON_RULE = "A .json file contains one array or SQuAD's form; a .jsonl file, one object per line."
TXT_RULE = "A .txt file is one text per line; rename a table to .csv or .tsv, and CoNLL to .conll."


def read_plain_text(data_file: DataFile, columns: Columns) -> Iterator[Row]:
    if any(not spec.is_optional for role, spec in columns.roles.items() if role != "text"):
        raise RepairError(f"{data_file.path} needs more columns than a text. {TXT_RULE}")
    for index, (location, line) in enumerate(_read_filled_lines(data_file)):
        if not index:
            data_file.warn_once(
                f"{data_file.path}: the first text is {line.strip()[:30]!r}. {TXT_RULE}"
            )
        yield location, {"text": line.rstrip("\r\n")}


def read_conll(data_file: DataFile, columns: Columns) -> Iterator[Row]:
    names = [columns.config.text_column or "tokens", columns.config.label_column or "tags"]
    indices, width = (
        columns.match(["text", *names, "token lines"], f"{data_file.path}, as CoNLL"),
        0,
    )
    lines = (
        entry for entry in enumerate(data_file.read_lines(), 1) if not CONLL_COMMENT.match(entry[1])
    )
    for block in (
        group for key, group in groupby(lines, lambda entry: not entry[1].strip()) if not key
    ):
        rows = {
            n: re.findall(r"[^ \t\r\n]+", line) for n, line in islice(block, MAX_SENTENCE_WORDS)
        }
        if next(block, None):
            raise data_file.build_error(min(rows), f"a sentence has over {len(rows):,} words.")
        for number, fields in rows.items():
            if len(fields) != (width := width or max(len(fields), 1 + columns.labeled)):
                raise data_file.build_error(number, f"expected {width} fields, got {len(fields)}.")
        words, tags = ([fields[index] for fields in rows.values()] for index in (0, -1))
        values = [" ".join(words), words, tags, [f"line {number}" for number in rows]]
        yield f"line {min(rows)}", {role: values[index] for role, index in indices.items()}


def read_json_lines(data_file: DataFile, columns: Columns) -> Iterator[Row]:
    items = (
        (location, _decode(line, data_file, location))
        for location, line in _read_filled_lines(data_file)
    )
    return match_objects(data_file.path, items, columns)


def read_json(data_file: DataFile, columns: Columns) -> Iterator[Row]:
    text = io.StringIO()
    for line in data_file.read_lines(int(get_max_megabytes(columns.config) * 1e6)):
        check_size(data_file.path, columns.config, text.tell() + text.write(line))
    if not isinstance(content := _decode(text.getvalue(), data_file, "top level"), list):
        return match_objects(data_file.path, _flatten_squad(data_file, content, columns), columns)
    items = enumerate(({"text": item} if isinstance(item, str) else item for item in content), 1)
    return match_objects(
        data_file.path, ((f"item {number}", item) for number, item in items), columns
    )


def match_objects(name: object, items: Iterable[Row], columns: Columns) -> Iterator[Row]:
    keys, indices = list[str](), dict[str, int]()
    for location, item in items:
        if not isinstance(item, dict):
            raise RepairError(f"{name}, {location}: expected a JSON object. {JSON_RULE}")
        if list(item) != keys or not keys:
            previous, keys = indices, list(item)
            indices = columns.match(keys, f"{name}, {location}")
            if previous and ("id" in previous) != ("id" in indices):
                raise RepairError(f"{name}, {location}: some rows have an id and some have none.")
        yield location, {role: item[keys[index]] for role, index in indices.items()}


def _read_filled_lines(data_file: DataFile) -> Iterator[tuple[str, str]]:
    return ((f"line {n}", line) for n, line in enumerate(data_file.read_lines(), 1) if line.strip())


def _decode(text: str, data_file: DataFile, location: str) -> Any:
    try:
        return JSON_DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise RepairError(
            f"{data_file.path}, {location}: {get_first_line(error)}. {JSON_RULE}"
        ) from error


def _flatten_squad(data_file: DataFile, content: Any, columns: Columns) -> Iterator[Row]:
    config, location = columns.config, "top level"
    try:
        for article, entry in enumerate(content["data"], 1):
            for paragraph, passage in enumerate(entry["paragraphs"], 1):
                location = f"article {article}, paragraph {paragraph}"
                for number, question in enumerate(passage["qas"], 1):
                    row = {"id": question["id"]} if "id" in question else {}
                    row[config.text_column or "text"] = passage["context"]
                    row[config.pair_column or "question"] = question["question"]
                    row[config.label_column or "answers"] = question.get("answers", [])
                    yield f"{location}, question {row.get('id', number)}", row
    except (KeyError, TypeError) as error:
        raise RepairError(
            f"{data_file.path}, {location}: not SQuAD ({error}). {JSON_RULE}"
        ) from error
