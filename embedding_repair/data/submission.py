"""Matching the header of `submit.sample`, a sample submission, to a task's output columns."""

import re
from collections.abc import Sequence
from pathlib import Path

from embedding_repair.config import RepairConfig
from embedding_repair.core.config import SubmitConfig
from embedding_repair.core.task.base import Task
from embedding_repair.core.types import normalize_name
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.data.columns import DEFAULT_NAMES
from embedding_repair.data.data_file import DataFile
from embedding_repair.data.delimited import SEPARATORS, split_line

# As in id, row_id, PhraseId and textID, but not in valid.
ID_NAME = re.compile(r"(?i:(^|[ _-])id$)|[a-z]I[dD]$")


def read_sample_header(config: RepairConfig) -> list[str]:
    """Return the column names of `submit.sample`, or none if it is not set."""
    if not config.submit.sample:
        return []
    data_file = DataFile(
        Path(config.submit.sample).expanduser(), (".csv", ".tsv"), config.data.encoding
    )
    line = next(filter(str.strip, data_file.read_lines()), "")
    header = max((split_line(line, separator) for separator in SEPARATORS), key=len)
    if (
        len(header) < 2
        or len({*map(normalize_name, header)} - {""}) < len(header)
        or "\n" in header[-1]
    ):
        raise RepairError(
            f"{data_file.path}: submit.sample needs a header of 2 or more distinct names, got "
            f"{[name[:30] for name in header[:12]]}."
        )
    return header


def find_id_name(header: Sequence[str]) -> list[str]:
    """Return the id column's name in a list, which is empty without a sample."""
    label_names = {name for names in DEFAULT_NAMES["label"] for name in names}
    candidates = [name for name in header if ID_NAME.search(name.strip())]
    return (candidates or sorted(header, key=lambda name: normalize_name(name) in label_names))[:1]


def match_sample_header(
    task: Task, config: SubmitConfig, header: Sequence[str]
) -> tuple[SubmitConfig, dict[str, str]]:
    """Return the settings to predict with, and the task's column for each name to write."""
    columns = task.decoder.get_columns(config)
    if not header:
        return config, {name: name for name in columns}
    unknown_names = {*map(normalize_name, header)} - {*map(normalize_name, columns)}
    if len(task.names) > 1 and {*map(normalize_name, task.names)} <= unknown_names:
        config = config.model_copy(update={"probabilities": True})
        columns = task.decoder.get_columns(config)
    by_name = {normalize_name(name): name for name in columns}
    id_column, (id_name,) = by_name.pop("id"), find_id_name(header)
    predictions = [name for name in header if name != id_name]
    first, *others = (
        name for name in task.decoder.get_columns(SubmitConfig()) if name != id_column
    )
    # One column takes the prediction under any name, unless that is several numbers.
    if len(predictions) == 1 and not (others and columns[first] is float):
        matches = {predictions[0]: by_name.get(normalize_name(predictions[0]), first)}
    else:
        by_name = {
            normalize_name(name.removeprefix("p_")): name for name in by_name.values()
        } | by_name
        matches = {name: by_name.get(normalize_name(name), "") for name in predictions}
    if unmatched := [name for name, column in matches.items() if not column]:
        raise RepairError(
            f"submit.sample ({config.sample}): no prediction matches the columns {unmatched[:12]}. "
            f"Beside the id ({id_name!r}), expected one column, one for each of "
            f"{task.names[:12]}, or some of {list(columns)[:12]}."
        )
    return config, {name: matches.get(name, id_column) for name in header}
