"""The records and model inputs that the readers pass to the tasks and the pipeline."""

import json
import re
from ast import literal_eval
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from unicodedata import normalize

from embedding_repair.core.utils.errors import RepairError

# A text, or a dict of `text` and further fields, such as `pair`.
ModelInput = str | dict[str, Any]
# The start of a list or dict literal. Spaced words, as in [ 1 ] or [ " a " ], do not match.
LITERAL_START = re.compile(
    r"""\{['"]|\[(['"\[\]{(\d-]|\s+['"\[{]\S|\s+-?\d+(?!\d|\s+[^\s\d-])|array\(|np\.)"""
)
# NumPy's wrappers, which are dropped, or else a token: a string, a number or a delimiter.
LITERAL_TOKEN = re.compile(
    r"""array(?=\()|np\.\w+|,\s*dtype=[^)]*|('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[-\w.]+|\S)"""
)


class Record(NamedTuple):
    """`cells` has the columns that are read by name. A nested one may contain lists and dicts."""

    location: str
    text: str
    label: str | None = None
    id: str | None = None
    cells: Mapping[str, Any] = {}

    def create_error(self, file: object, cause: str) -> RepairError:
        return RepairError(f"{file}, {self.location}: {cause}")


class ColumnSpec(NamedTuple):
    """A column that is read by its `name` or, failing that, by one of its `aliases`."""

    name: str
    aliases: tuple[str, ...] = ()
    is_optional: bool = False
    is_nested: bool = False


class InputSchema(NamedTuple):
    """The columns of a task's files. Any `target_columns` replace the label column."""

    columns: Sequence[ColumnSpec] = ()
    target_columns: Sequence[ColumnSpec] = ()
    # Tried before the default names of the text column.
    text_names: tuple[str, ...] = ()
    # The input is a list of words, which the first of `columns` may supply instead of the text.
    has_words: bool = False


class TextSplits(NamedTuple):
    """The texts to score (`train`), to predict (`test`), and only to learn from (`plain`).

    `encoding_task` is the serialized task that encodes them. If `is_self_supervised`, `train` is
    a sample of the plain texts.
    """

    train: Sequence[ModelInput] = ()
    test: Sequence[ModelInput] = ()
    plain: Sequence[str] = ()
    is_self_supervised: bool = False
    encoding_task: Mapping[str, Any] = {"kind": "body"}


def parse_literal(file: object, record: Record, cell: Any) -> Any:
    """Return the list or dict that JSON, Python or NumPy wrote into `cell`, or else `cell`."""
    text = cell.strip() if isinstance(cell, str) else ""
    if not LITERAL_START.match(text):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    tokens = [token for token in LITERAL_TOKEN.findall(text) if token]
    if "..." in tokens and tokens[-1] in "]}":
        raise record.create_error(
            file, "NumPy shortened a list with '...'. Save it as .jsonl or .parquet."
        )
    # NumPy writes no commas, and Python would join 'a' 'b' into one string.
    source = "".join(
        token if previous in "[{(,:" or token in "]}),:" else f",{token}"
        for previous, token in zip(["[", *tokens], tokens, strict=False)
    )
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        if isinstance(value := literal_eval(source), list | dict):
            return value
    if text[1] in "'\"":
        raise record.create_error(file, f"{text[:40]!r} is not a valid list.")
    return cell


def get_text(model_input: ModelInput) -> str:
    """Return the text that identifies an input. Two questions about one text count as the same."""
    if isinstance(model_input, str):
        return model_input
    return " ".join(
        filter(
            None, [model_input["text"], model_input.get("pair"), *model_input.get("choices", ())]
        )
    )


def normalize_name(name: str) -> str:
    """Normalize the case, spacing and Unicode form of a column or class name."""
    words = normalize("NFC", name).replace("\ufeff", "").replace("_", " ").split()
    return " ".join(words).casefold()
