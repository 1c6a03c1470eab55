"""Classifying a tuple of spans from the hidden states at their first and last tokens.

transformers has no such head, so a token classifier gives each token features of the shape
[span, endpoint, class, 1 + RANK]. Feature 0 adds to the class's logit. The others are multiplied
between the first span and each later one, as a low-rank bilinear term.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from embedding_repair.core.checkpoint.sequences import TokenIds
from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.checkpoint.vocabulary import Vocabulary
from embedding_repair.core.config import DataConfig, FinetuneConfig
from embedding_repair.core.examples import UNLIMITED_LENGTH, Batch, Example
from embedding_repair.core.task.base import Task, create_missing_head_error
from embedding_repair.core.task.encoder import InputEncoder
from embedding_repair.core.task.head import ForwardResult
from embedding_repair.core.types import ColumnSpec, InputSchema, ModelInput, Record, parse_literal
from embedding_repair.tasks.common import classes, heads
from embedding_repair.tasks.common.labels import encode_class_labels, rename_outputs
from embedding_repair.tasks.common.offsets import Span, find_overlapping_tokens, parse_span

if TYPE_CHECKING:
    from torch import Tensor

# Part of the exported head's format.
RANK = 32


class SpanEncoder(InputEncoder):
    """An example's `positions` are those of each span's first and last token."""

    def __init__(self, span_count: int) -> None:
        super().__init__()
        self.span_count = span_count

    def read_input(self, file: str, record: Record, data: DataConfig) -> ModelInput:
        if len(spans := parse_spans(file, record, data.span_columns)) != self.span_count:
            problem = f"{len(spans)} spans, where the head reads {self.span_count}."
            raise record.create_error(file, problem)
        return {"text": record.text, "spans": spans}

    def encode(
        self, vocabulary: Vocabulary, inputs: Sequence[Any], max_length: int | None
    ) -> list[Example]:
        sequences, examples = vocabulary.sequences, []
        reserved_count = len(sequences.add_special_tokens([]))
        for ids, endpoints in encode_near_spans(vocabulary, inputs, max_length, reserved_count):
            positions = (np.array(endpoints) + len(sequences.prefix_ids)).tolist()
            examples.append(Example(sequences.add_special_tokens(ids), positions=positions))
        return examples


class SpanHead(heads.LinearHead):
    auto_class_name = "AutoModelForTokenClassification"

    def __init__(self, task: Task, span_count: int) -> None:
        self.shape = span_count, 2, len(task.names), 1 + RANK
        names = heads.build_placeholder_names(math.prod(self.shape))
        super().__init__(names, task.is_new, task.to_json())

    def extract_outputs(self, result: Any, batch: Batch) -> "Tensor":
        import torch

        # A plain text has no spans, and gets its whole length for each.
        positions = batch.ids.new_tensor(
            [item.positions or [[0, len(item.ids) - 1]] * self.shape[0] for item in batch.examples]
        )
        rows, spans, ends = (
            torch.arange(size, device=positions.device) for size in positions.shape
        )
        features = result.logits.unflatten(2, self.shape)
        features = features[rows[:, None, None], positions, spans[:, None], ends].sum(2)
        products = (features[:, :1, :, 1:] * features[:, 1:, :, 1:]).sum((1, 3))
        logits: Tensor = features[..., 0].sum(1) + products / math.sqrt(RANK)
        return logits

    def extract_features(self, result: Any, batch: Batch) -> "Tensor":
        return super().extract_outputs(result, batch)

    def compute_agreement(self, actual: ForwardResult, reference: ForwardResult) -> dict[str, Any]:
        return heads.compare_class_outputs(self, actual, reference)


@dataclass
class SpanClassificationTask(Task):
    assumed_order: list[str] | None = None
    span_count: int = 0

    key, data_keys = "spans", frozenset({"labels", "span_columns"})
    marker: ClassVar = {"kind": "spans"}

    def __post_init__(self) -> None:
        self.structured_encoder = SpanEncoder(self.span_count)
        self.head = SpanHead(self, self.span_count)
        self.loss = classes.CrossEntropyLoss(len(self.names), self.assumed_order)
        self.decoder, self.blender = classes.ClassDecoder(self.names), classes.ProbabilityBlender()
        self.metric = classes.MacroF1(self.names, requires_all_classes=not self.is_new)
        self.metric.default_output_scores = ("log_loss",)
        self.linear_model = classes.LogisticModel(len(self.names))

    @classmethod
    def from_source(cls, source: ModelSource) -> Self | None:
        stored = source.config.get(heads.STORED_TASK_KEY) or {}
        return cls.from_json(stored) if cls.marker.items() <= stored.items() else None

    @classmethod
    def get_input_schema(cls, data: DataConfig) -> InputSchema:
        if data.span_columns:
            return InputSchema(list_span_columns(data.span_columns))
        return InputSchema([ColumnSpec("spans", ("span",), is_nested=True)])

    @classmethod
    def for_prediction(cls, source: ModelSource, data: DataConfig) -> Self:
        if not (task := cls.from_source(source)):
            raise create_missing_head_error(source, cls.key)
        return replace(task, names=rename_outputs(task.names, task.names, data))

    @classmethod
    def for_training(
        cls,
        source: ModelSource,
        file: str,
        records: Sequence[Record],
        data: DataConfig,
        finetune: FinetuneConfig,
    ) -> tuple[Self, list[int]]:
        task = cls(is_new=True) if finetune.new_head else cls.for_prediction(source, data)
        stored = cls.from_source(source)
        names, targets, order = encode_class_labels(
            file, records, data, task.names or None, stored.names if stored else None
        )
        span_count = task.span_count or len(parse_spans(file, records[0], data.span_columns))
        return replace(task, names=names, assumed_order=order, span_count=span_count), targets


def list_span_columns(names: Sequence[str]) -> list[ColumnSpec]:
    """Return the columns of each span: its start, and its text or its end."""
    return [
        column
        for name in names
        for column in (
            ColumnSpec(f"{name}-offset", (f"{name} offset", f"{name} start", f"{name}-start")),
            ColumnSpec(name, is_optional=True),
            ColumnSpec(f"{name}-end", (f"{name} end",), is_optional=True),
        )
    ]


def parse_spans(file: str, record: Record, columns: Sequence[str] | None) -> list[Span]:
    cells = record.cells
    if columns:
        return [
            parse_span(
                file, record, name, cells[f"{name}-offset"], *map(cells.get, (f"{name}-end", name))
            )
            for name in columns
        ]
    items, spans = parse_literal(file, record, cells["spans"]), []
    if not (isinstance(items, list) and items and isinstance(items[0], list | tuple | dict)):
        items = [items]
    for number, item in enumerate(items, 1):
        match item:
            case [start, end] | {"start": start, "end": end}:
                spans.append(parse_span(file, record, f"span {number}", start, end))
            case _:
                problem = "the spans should be a list such as [[0, 4], [9, 15]]."
                raise record.create_error(file, problem)
    return spans


def encode_near_spans(
    vocabulary: Vocabulary, inputs: Sequence[Any], max_length: int | None, reserved_count: int
) -> list[tuple[TokenIds, list[Span]]]:
    """Return each text's tokens and its spans' endpoints. Truncation keeps the nearest tokens."""
    sequences, results = vocabulary.sequences, []
    max_length = sequences.clamp_length(max_length or UNLIMITED_LENGTH) - reserved_count
    encoded = sequences.encode_with_offsets([item["text"] for item in inputs])
    for item, (ids, offsets) in zip(inputs, encoded, strict=True):
        ids, starts = ids or [sequences.blank_id], [start for start, _ in offsets]
        # A span of characters that the tokenizer drops is read at the next token.
        span_tokens = [
            find_overlapping_tokens(offsets, span)
            or [min(int(np.searchsorted(starts, span[0])), len(ids) - 1)]
            for span in item["spans"]
        ]
        endpoints = np.array([[indices[0], indices[-1]] for indices in span_tokens])
        distances = abs(np.arange(len(ids))[:, None] - endpoints.ravel()).min(1)
        kept = np.sort(distances.argsort(stable=True)[: max(max_length, endpoints.size)])
        results.append(([ids[index] for index in kept], np.searchsorted(kept, endpoints).tolist()))
    return results
