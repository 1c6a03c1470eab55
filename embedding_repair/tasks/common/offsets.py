"""Parsing character spans, and finding their tokens."""

import re
from collections.abc import Sequence
from typing import Any

from embedding_repair.core.types import Record

# The offset of the first character, and the offset after the last.
Span = list[int]


def parse_span(
    file: str, record: Record, name: str, start: Any, end: Any = None, content: Any = None
) -> Span:
    """Parse `start`, and `end` or the span's `content`. If both are present, they must agree."""
    text, start = record.text, _parse_offset(file, record, f"the start of {name}", start)
    if end not in (None, ""):
        end = _parse_offset(file, record, f"the end of {name}", end)
    elif content:
        end = start + len(content)
    else:
        raise record.create_error(file, f"{name} needs its text or its end, beside its start.")
    if not start < end <= len(text):
        problem = f"runs from offset {start} to {end}, in a text of {len(text)} characters."
    elif content and text[start:end] != content:
        problem = (
            f"is {content[:40]!r}, but the text has {text[start:end][:40]!r} at offset {start}. "
            "Offsets count characters from 0."
        )
    elif not text[start:end].strip():
        problem = f"covers only spaces, at offset {start}."
    else:
        return [start, end]
    raise record.create_error(file, f"{name} {problem}")


def find_overlapping_tokens(offsets: Sequence[Sequence[int]], span: Sequence[int]) -> list[int]:
    return [
        index for index, (start, end) in enumerate(offsets) if start < span[1] and end > span[0]
    ]


def _parse_offset(file: str, record: Record, name: str, value: Any) -> int:
    if not (match := re.fullmatch(r"\s*([0-9]{1,9})(\.0*)?\s*", str(value))):
        actual = "missing" if value in (None, "") else repr(str(value)[:40])
        raise record.create_error(file, f"{name} is {actual}, where an offset from 0 should be.")
    return int(match[1])
