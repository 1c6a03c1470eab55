"""Matching a file's labels to the model's outputs, without ever guessing their order."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from embedding_repair.core.config import DataConfig
from embedding_repair.core.examples import Array
from embedding_repair.core.types import Record, normalize_name
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.core.utils.log import logger
from embedding_repair.tasks.common.heads import has_conflicting_order

OUTPUT_INDEX = re.compile(r"(?:label )?([0-9]{1,9})(?:\.0+)?")
# Another order is the true one if it gains this much recall, and this many standard errors.
MIN_RECALL_GAIN, MIN_Z_SCORE = 0.2, 4


class EncodedLabels(NamedTuple):
    """`assumed_order` holds the file's label for each output, unless the config confirms it."""

    names: list[str]
    targets: list[int]
    assumed_order: list[str] | None


def rename_outputs(names: list[str], stored_names: list[str] | None, data: DataConfig) -> list[str]:
    """Return `data.labels` if it is set, and else `names`. `stored_names` are the config's."""
    if data.labels and len(data.labels) != len(names):
        raise RepairError(
            f"data.labels has {len(data.labels)} classes, but the model has {len(names)} outputs."
        )
    if data.labels and has_conflicting_order(data.labels, stored_names):
        raise RepairError(f"data.labels is {data.labels}, but the model's outputs are {names}.")
    return _check_distinct(data.labels or names)


def encode_class_labels(
    file: str,
    records: Sequence[Record],
    data: DataConfig,
    head_names: list[str] | None,
    stored_names: list[str] | None,
    *,
    requires_all_classes: bool = True,
) -> EncodedLabels:
    """Encode the labels for a stored head with `head_names`, or for a new head if that is None."""
    is_new, names = head_names is None, head_names or _list_classes(file, records, data)
    classes = names if is_new or data.labels or stored_names else None
    targets, file_labels = encode_labels(file, records, classes, len(names))
    names = classes or file_labels
    if requires_all_classes and (absent := set(range(len(names))) - set(targets)):
        raise RepairError(f"{file} has no row of the class {names[min(absent)]!r}.")
    stored_keys = [*map(normalize_label, stored_names or ())]
    is_confirmed = is_new or [*map(normalize_label, file_labels)] == stored_keys
    return EncodedLabels(names, targets, None if is_confirmed else file_labels)


def encode_labels(
    file: str, records: Sequence[Record], classes: list[str] | None, output_count: int
) -> tuple[list[int], list[str]]:
    """Return each record's output index, and the label that stands for each output in `file`."""
    first_records: dict[str, Record] = {}
    for record in records:
        first_records.setdefault(record.label or "", record)
    for label, record in first_records.items():
        if not label.strip():
            raise record.create_error(file, "the label is missing.")

    keys = {label: normalize_label(label) for label in first_records}
    are_numbers = all(key.isdecimal() for key in keys.values())
    index_names = [str(index) for index in range(output_count)]
    if classes and (not are_numbers or any(normalize_label(name).isdecimal() for name in classes)):
        file_labels = classes
    elif are_numbers:
        file_labels = index_names
        logger.info(f"The labels in {file} are numbers, so 0 is taken as the model's first output.")
    else:
        raise RepairError(
            "The model's config does not name its classes, so the order of "
            f"{sorted(set(keys.values()))[: output_count + 1]} in {file} is unknown. Set "
            "data.labels to the class names in the order of the model's outputs."
        )
    indices = {normalize_label(name): index for index, name in enumerate(file_labels)}
    for label, record in first_records.items():
        if keys[label] not in indices:
            raise record.create_error(
                file,
                f"unknown class {label[:40]!r}. The classes are {classes or index_names}; "
                "data.labels sets other names.",
            )
    return [indices[keys[record.label or ""]] for record in records], file_labels


def check_label_order(file_labels: list[str], confusion_matrices: Sequence[Array]) -> None:
    """Raise if a permutation of the labels fits the best of the predictions far better."""
    from scipy.optimize import linear_sum_assignment

    sizes, labels = confusion_matrices[0].sum(1).clip(1), np.arange(len(file_labels))
    # Under recall, a model that always predicts one class favors no permutation.
    recalls = [counts / sizes[:, None] for counts in confusion_matrices]
    pairs = [(recall, linear_sum_assignment(recall, maximize=True)[1]) for recall in recalls]
    recall, order = max(pairs, key=lambda pair: pair[0][labels, pair[1]].sum())
    moved = labels[order != labels]
    permuted, actual = recall[moved, order[moved]], recall[moved, moved]
    gain, error = (permuted - actual).sum(), np.sqrt(((permuted + actual) / sizes[moved]).sum())
    if gain > max(MIN_RECALL_GAIN * len(moved), MIN_Z_SCORE * error):
        likely_order = ",".join(file_labels[label] for label in np.argsort(order))
        raise RepairError(
            "The labels seem to be in another order than the model's outputs: its recall of "
            f"{[file_labels[label] for label in moved]} is {actual.mean():.0%}, and would be "
            f"{permuted.mean():.0%} in the likely order. Set data.labels=[{likely_order}] or, if "
            "the labels are right, polish.check_labels=false."
        )


def normalize_label(name: str) -> str:
    """Return one key for every spelling of a class: 1, 1.0 and LABEL_1; Good and good."""
    match = OUTPUT_INDEX.fullmatch(normalize_name(name))
    return str(int(match[1])) if match else normalize_name(name)


def _list_classes(file: str, records: Sequence[Record], data: DataConfig) -> list[str]:
    """A new head's order is free: that of `data.labels`, or else sorted."""
    if data.labels:
        return _check_distinct(data.labels)
    spellings: dict[str, str] = {}
    for label in filter(None, ((record.label or "").strip() for record in records)):
        spellings.setdefault(normalize_label(label), label)
    if not 2 <= len(spellings) <= max(len(records) // 2, 2):
        raise RepairError(
            f"{file} has {len(spellings):,} different labels in {len(records):,} rows. Is "
            "data.label_column the right column? Real values belong in data.targets."
        )
    return [spellings[key] for key in sorted(spellings)]


def _check_distinct(names: list[str]) -> list[str]:
    if len(set(map(normalize_label, names))) < len(names):
        raise RepairError(f"The classes {names} name one class twice. Correct data.labels.")
    return names
