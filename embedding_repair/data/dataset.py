"""A repair's texts and labels, read and checked before any slow work."""

import hashlib
import json
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from embedding_repair.config import RepairConfig
from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.config import DataConfig
from embedding_repair.core.task.base import Task
from embedding_repair.core.types import InputSchema, ModelInput, Record, TextSplits, get_text
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.data.columns import Columns
from embedding_repair.data.corpus import sample_corpus, split_passages
from embedding_repair.data.duplicates import group_rows, normalize_text
from embedding_repair.data.loading import (
    Labeled,
    Unlabeled,
    get_row_ids,
    get_source_name,
    load_labeled,
    load_records,
    stream_records,
)
from embedding_repair.data.submission import find_id_name, match_sample_header, read_sample_header
from embedding_repair.tasks import detect_task, select_task_class


@dataclass(frozen=True)
class Dataset:
    """Labelled rows with the same number in `groups` stay together; folds share out `strata`."""

    task: Task
    train_texts: list[ModelInput]
    targets: list[Any]
    train_ids: list[str]
    groups: list[int]
    strata: list[int]
    test_texts: list[ModelInput]
    test_ids: list[str]
    plain_texts: list[str]
    sample_header: Sequence[str] = ()

    @property
    def texts(self) -> TextSplits:
        is_self_supervised = bool(self.task.objective and self.train_texts)
        parts = self.train_texts, self.test_texts, self.plain_texts
        return TextSplits(*parts, is_self_supervised, self.task.encoding_task.to_json())

    @property
    def slices(self) -> list[str]:
        slices = [*map(self.task.encoder.get_slice, self.train_texts)]
        return slices if any(slices) else []

    def digest_ids(self) -> dict[str, str]:
        """What tells these rows from another file's: their ids or, for mere row numbers, texts."""
        parts = {
            "train_ids": (self.train_ids, self.train_texts),
            "test_ids": (self.test_ids, self.test_texts),
        }
        digests = {}
        for part, (ids, texts) in parts.items():
            keys = texts if ids == [*map(str, range(len(ids)))] else ids
            digests[part] = hashlib.sha256(json.dumps(keys).encode()).hexdigest()
        return digests

    def summarize(self) -> str:
        if self.task.objective:
            return f"{len(self.train_texts) + len(self.plain_texts):,} passages to learn from."
        seen = set(map(_get_duplicate_key, self.train_texts)) - {""}
        overlap = sum(_get_duplicate_key(text) in seen for text in self.test_texts)
        others = len(self.test_texts) + len(self.plain_texts)
        sizes = f"{len(self.train_texts):,} labelled and {others:,} unlabelled texts"
        return (
            f"{sizes}; {overlap:,} of the unlabelled ones are also among the labelled."
            if overlap
            else f"{sizes}."
        )


def load_dataset(
    source: ModelSource,
    train: Labeled | None,
    test: Unlabeled | None,
    config: RepairConfig,
    texts: Unlabeled | None = None,
) -> Dataset:
    group, stratum, data = config.cv.group_column, config.cv.stratify_column, config.data
    task, task_class = detect_task(source), select_task_class(source, config.data, config.finetune)
    name, labeled, unlabeled, targets = "", list[Record](), list[Record](), list[Any]()
    header, plain = read_sample_header(config), list[str]()
    if train is not None:
        others = [column for column in (group, stratum) if column]
        name, labeled = load_labeled(
            train, Columns(data, True, others, get_input_schema(task_class, data))
        )
    if test is not None:
        unlabeled = load_records(test, build_input_columns(task_class, data, header))
    if labeled:
        task, targets = task_class.for_training(source, name, labeled, data, config.finetune)
        task.decoder.get_columns(config.submit)
    elif unlabeled and (task.names or task.structured_encoder) and not task.language_objective:
        task = get_prediction_task(source, config)
    if header and unlabeled and task.names and not task.language_objective:
        match_sample_header(task, config.submit, header)
    has_texts = bool(unlabeled) or texts is not None
    _check_settings(task, config, has_targets=bool(labeled), has_texts=has_texts)
    if texts is not None:
        corpus_name = get_source_name(texts, labeled=False)
        records = stream_records(texts, _build_corpus_columns(data), writes_ids=False)
        plain = sample_corpus(
            corpus_name, _select_texts(corpus_name, records), source, task, config
        )
    test_texts = read_inputs(task, get_source_name(test, labeled=False), unlabeled, data)
    if task.objective:
        dataset = _build_self_supervised_dataset(task, [*map(get_text, test_texts), *plain], config)
        if task.language_objective:
            return dataset
        return replace(
            dataset, test_texts=test_texts, test_ids=get_row_ids(unlabeled), sample_header=header
        )

    def read_column(column: str) -> list[str]:
        for record in labeled:
            if not record.cells[column].strip():
                raise RepairError(f"{name}, {record.location}: the column {column!r} is empty.")
        return [normalize_text(record.cells[column]) for record in labeled]

    train_texts, strata = read_inputs(task, name, labeled, data), []
    if stratum:
        strata = group_rows(read_column(stratum))
    elif targets:
        strata = task.metric.assign_strata(targets, [*map(task.encoder.get_slice, train_texts)])
    return Dataset(
        task=task,
        train_texts=train_texts,
        targets=targets,
        train_ids=get_row_ids(labeled),
        groups=group_rows(
            [*map(_get_duplicate_key, train_texts)], *([read_column(group)] if group else [])
        ),
        strata=strata,
        test_texts=test_texts,
        test_ids=get_row_ids(unlabeled),
        plain_texts=plain,
        sample_header=header,
    )


def get_input_schema(task_class: Task | type[Task], data: DataConfig) -> InputSchema:
    schema = task_class.get_input_schema(data)
    if data.pair_column and data.pair_column not in (part.name for part in schema.columns):
        raise RepairError("data.pair_column needs a head that classifies, scores or answers.")
    return schema


def read_inputs(
    task: Task, name: str, records: Iterable[Record], data: DataConfig
) -> list[ModelInput]:
    inputs = [task.encoder.read_input(name, record, data) for record in records]
    if len(set(map(type, inputs))) > 1:
        raise RepairError(f"{name} holds both single texts and pairs.")
    return inputs


def _get_duplicate_key(model_input: ModelInput) -> str:
    return normalize_text(get_text(model_input))


def _check_settings(
    task: Task, config: RepairConfig, *, has_targets: bool, has_texts: bool
) -> None:
    finetune, has_probe = config.finetune, config.probe.method != "none"
    tunes_on_texts = has_texts and task.objective and not task.language_objective
    if not has_targets and (
        has_probe or finetune.new_head or (finetune.is_enabled and not tunes_on_texts)
    ):
        raise RepairError("The finetune and probe settings need labelled texts to train on.")
    has_fixed_outputs = task.linear_model and not task.structured_encoder
    if not has_fixed_outputs and (has_probe or finetune.target_tokens or finetune.recalibrate):
        raise RepairError(
            "probe.method, finetune.target_tokens and finetune.recalibrate are for a head that "
            "gives a whole text one class or real values."
        )


def load_plain_texts(source: Unlabeled, config: RepairConfig) -> list[str]:
    """Return every text, never a sample, so the size limits apply."""
    columns = _build_corpus_columns(config.data)
    records = load_records(source, columns, writes_ids=False, checks_ids=False)
    return list(_select_texts(get_source_name(source, labeled=False), records))


def _build_corpus_columns(data: DataConfig) -> Columns:
    return Columns(data.model_copy(update={"id_column": None}), False)


def _select_texts(name: str, records: Iterable[Record]) -> Iterator[str]:
    texts = (record.text for record in records if record.text.strip())
    if (first := next(texts, None)) is None:
        raise RepairError(f"{name} has no rows, or every text is empty.")
    yield first
    yield from texts


def _build_self_supervised_dataset(task: Task, texts: list[str], config: RepairConfig) -> Dataset:
    """Each distinct passage once, so that none that is held out is also trained on."""
    passages = list(
        {normalize_text(passage): passage for passage in split_passages(texts)}.values()
    )
    random.Random(0).shuffle(passages)
    # The priors of an encoder learn from the passages outside the sample.
    max_count = len(passages) if task.language_objective else (len(passages) + 1) // 2
    count = min(config.language.scored_texts, max_count)
    rows, zeros = list(range(count)), [0] * count
    return Dataset(
        task, [*passages[:count]], zeros, [*map(str, rows)], rows, zeros, [], [], passages[count:]
    )


def build_input_columns(
    task: Task | type[Task], data: DataConfig, sample_header: Sequence[str] = ()
) -> Columns:
    """Those of a file without labels. A competition names its ids as its sample does."""
    return Columns(
        data, False, schema=get_input_schema(task, data), id_names=find_id_name(sample_header)
    )


def get_prediction_task(source: ModelSource, config: RepairConfig) -> Task:
    """What the model's own head predicts, if it has one that suits the settings."""
    task = select_task_class(source, config.data, config.finetune).for_prediction(
        source, config.data
    )
    task.decoder.get_columns(config.submit)
    return task


def check_fold_sizes(path: str, dataset: Dataset, config: RepairConfig) -> None:
    folds, cv = len(config.cv.folds), config.cv
    # A group counts once, under its first row's stratum.
    sizes = Counter(dataset.strata[first] for first in set(dataset.groups))
    if sizes.total() < folds:
        unit = f"groups in {cv.group_column!r}" if cv.group_column else "different texts"
        raise RepairError(
            f"{path} has {sizes.total()} {unit}, fewer than the {folds} folds. Copies of a text "
            "count as one, and join their groups. Shorten cv.folds."
        )
    if max((Counter(dataset.strata) if cv.group_column else sizes).values()) < folds:
        raise RepairError(
            f"{path}: no value of {cv.stratify_column or 'the label'} has as many different "
            f"texts as the {folds} folds, so they cannot be stratified by it."
        )
    if cv.group_column or cv.stratify_column:
        return
    for output, name in enumerate(dataset.task.metric.required_strata):
        if sizes[output] < folds:
            raise RepairError(
                f"{path}: the class {name!r} has {sizes[output]} different texts, fewer than the "
                f"{folds} folds. Add texts or shorten cv.folds."
            )
