"""Parsing a column of real values, with either decimal mark."""

import re
from collections.abc import Sequence
from unicodedata import normalize

from embedding_repair.core.types import Record

# By decimal mark. The other mark, or a space, may group thousands.
PATTERNS = {
    mark: re.compile(
        rf"[-+]?(([0-9]+|[1-9][0-9]{{0,2}}([{other} ][0-9]{{3}})+)([{mark}][0-9]*)?|[{mark}][0-9]+)"
        r"([eE][-+]?[0-9]+)?"
    )
    for mark, other in ((".", ","), (",", "."))
}
MINUS = "\N{MINUS SIGN}"
# Training is in float32, and squares the values.
MAX_VALUE = 1e18


def parse_numbers(file: str, records: Sequence[Record], name: str) -> list[float]:
    """The column `name` has one decimal mark, which values such as 2,5 and 1.200,5 determine."""
    cells = [normalize("NFKC", row.cells[name]).strip().replace(MINUS, "-") for row in records]
    cell_marks = [[mark for mark in PATTERNS if PATTERNS[mark].fullmatch(cell)] for cell in cells]
    certain_mark = next((marks[0] for marks in cell_marks if len(marks) == 1), None)
    mark, values = certain_mark or ".", []
    for record, cell, marks in zip(records, cells, cell_marks, strict=True):
        digits = re.sub(rf"[^-+0-9eE{mark}]", "", cell).replace(mark, ".")
        if not marks or (mark in marks and not abs(float(digits)) < MAX_VALUE):
            problem = f"{cell[:40]!r}, not a usable number" if cell else "missing"
        elif mark not in marks:
            problem = f"{cell}, but other rows mark decimals with {mark!r}"
        elif "," in cell and not certain_mark:
            problem = f"{cell}, whose comma may mark decimals or thousands"
        else:
            values.append(float(digits))
            continue
        raise record.create_error(file, f"the target {name!r} is {problem}.")
    return values
