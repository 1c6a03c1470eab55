"""Tagging each word at its first token, scored by entity-level F1.

An example's outputs are a dict of its words' `logits`, and its target a list of tag indices.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from embedding_repair.core.checkpoint.sequences import TokenIds
from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.checkpoint.vocabulary import Vocabulary
from embedding_repair.core.config import DataConfig, FinetuneConfig, SubmitConfig
from embedding_repair.core.examples import MAX_TRAINING_LENGTH, Array, Batch, Example, Targets
from embedding_repair.core.task.base import ContextPolicy, Task, create_missing_head_error
from embedding_repair.core.task.decoder import Blender, Decoder
from embedding_repair.core.task.encoder import InputEncoder
from embedding_repair.core.task.head import ForwardResult
from embedding_repair.core.task.loss import BoundLoss, LossConfig
from embedding_repair.core.task.metric import Metric
from embedding_repair.core.types import ColumnSpec, InputSchema, ModelInput, Record, parse_literal
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.tasks.common import classes, heads
from embedding_repair.tasks.common.labels import encode_class_labels, rename_outputs

if TYPE_CHECKING:
    from torch import Tensor

WORD = re.compile(r"\w+|[^\w\s]")
# The IOB, BIOES and BILOU schemes. Any other tag but O is an entity of one word.
PREFIXED_TAG = re.compile(r"([BIESLU])[-_](.+)")
TAG_COLUMN_NAMES = ("ner tags", "labels", "label", "ner", "tag", "pos tags", "upos")
STORED_DIGITS = 4


class WordEncoder(InputEncoder):
    """An example's `positions` hold, for each of its sequences, each word's first token."""

    def read_input(self, file: str, record: Record, data: DataConfig) -> ModelInput:
        words = _parse_words(file, record, data)
        return {"text": " ".join(words), "words": words}

    def encode(
        self, vocabulary: Vocabulary, inputs: Sequence[Any], max_length: int | None
    ) -> list[Example]:
        """A long sentence is split between words, into sequences of about equal length."""
        sequences, examples = vocabulary.sequences, []
        size = sequences.clamp_length(max_length or self.default_max_length)
        size -= len(sequences.add_special_tokens([]))
        for words in sequences.encode_words([item["words"] for item in inputs]):
            total = sum(map(len, words))
            even_size, bodies, positions = (
                total / -(-total // size or 1),
                [TokenIds()],
                [TokenIds()],
            )
            for ids in words:
                if bodies[-1] and (len(bodies[-1]) >= even_size or len(bodies[-1] + ids) > size):
                    bodies.append([])
                    positions.append([])
                positions[-1].append(len(sequences.prefix_ids + bodies[-1]))
                bodies[-1] += ids[:size]
            rows = [sequences.add_special_tokens(body or [sequences.blank_id]) for body in bodies]
            example = Example.from_sequences([(ids, None) for ids in rows])
            examples.append(example._replace(positions=positions))
        return examples

    def count_truncated(
        self, vocabulary: Vocabulary, inputs: Sequence[Any], max_length: int | None
    ) -> int:
        return 0


class TagHead(heads.LinearHead):
    auto_class_name = "AutoModelForTokenClassification"
    min_retained_dependence = classes.MIN_RETAINED_INFORMATION

    def collect_outputs(self, outputs: "Tensor", batch: Batch) -> list[Any]:
        logits = heads.convert_to_numpy(outputs).round(STORED_DIGITS)
        return [{"logits": logits[index].tolist()} for index in _locate_words(batch.examples)]

    def measure_input_dependence(self, features: Array) -> float:
        return classes.compute_mutual_information(features)

    def compute_agreement(self, actual: ForwardResult, reference: ForwardResult) -> dict[str, Any]:
        predictions, targets = (
            TagDecoder(self.names).decode_predictions(heads.collect_array(self, forward))
            for forward in (actual, reference)
        )
        counts = EntityF1(self.names).compute_statistics(targets, predictions)[..., 0]
        is_equal = np.equal(np.concatenate(predictions), np.concatenate(targets))
        return {"agreement": is_equal, "matched": counts[:, 0], "entities": counts[:, 1]}

    def summarize_agreement(self, means: dict[str, float]) -> dict[str, float]:
        f1 = means["matched"] / means["entities"] if means["entities"] else 1.0
        return {"agreement": means["agreement"], EntityF1.key: f1}


class TagLoss(classes.CrossEntropyLoss):
    def bind(self, targets: Targets, config: LossConfig) -> BoundLoss:
        words_per_text = max(sum(map(len, targets)) / len(targets), 1)

        def compute_loss(logits: "Tensor", examples: Sequence[Example]) -> "Tensor":
            rows, columns = map(_flatten, zip(*_locate_words(examples), strict=True))
            tags = _flatten(example.target for example in examples)
            return -logits.log_softmax(2)[rows, columns, tags].sum() / words_per_text

        return BoundLoss(compute_loss)

    def check_targets(self, targets: Targets, predictions: Sequence[Targets]) -> None:
        super().check_targets(_flatten(targets), [*map(_flatten, predictions)])


class TagDecoder(Decoder):
    def __init__(self, names: Sequence[str]) -> None:
        self.names = names

    def decode_predictions(self, outputs: Array) -> list[Any]:
        return [_stack_logits([output], self.names).argmax(1).tolist() for output in outputs]

    def format_targets(self, targets: Targets, inputs: Sequence[ModelInput]) -> list[Any]:
        return [[self.names[index] for index in tags] for tags in targets]

    def describe_target(self, target: Any, model_input: Any) -> str:
        entities = sorted(extract_entities(*self.format_targets([target], ())), key=lambda e: e[1])
        words = model_input["words"]
        texts = [f"{' '.join(words[first : last + 1])} ({kind})" for kind, first, last in entities]
        return ", ".join(texts) or "no entity"

    def compute_confidence(self, outputs: Array) -> Array:
        return np.array([self._get_probabilities(output).min(initial=1) for output in outputs])

    def get_columns(self, config: SubmitConfig) -> dict[str, type]:
        if config.top_k > 1:
            raise RepairError("submit.top_k needs one class for a text, not a tag for each word.")
        columns: dict[str, type] = {"tags": list[str], "id": str, "tokens": list[str]}
        return columns | ({"probabilities": list[float]} if config.probabilities else {})

    def build_rows(
        self, ids: Sequence[str], inputs: Sequence[Any], outputs: Array, config: SubmitConfig
    ) -> list[list[Any]]:
        all_tags, rows = self.format_outputs(outputs, inputs), []
        for tags, row_id, item, output in zip(all_tags, ids, inputs, outputs, strict=True):
            probabilities = (
                [self._get_probabilities(output).tolist()] if config.probabilities else []
            )
            rows.append([tags, row_id, item["words"], *probabilities])
        return rows

    def _get_probabilities(self, output: Any) -> Array:
        probabilities: Array = classes.softmax(_stack_logits([output], self.names)).max(1)
        return probabilities


class TagBlender(Blender):
    def __init__(self, names: Sequence[str]) -> None:
        self.names = names

    def average_outputs(self, outputs: Sequence[Array]) -> Array:
        weights = [1 / len(outputs)] * len(outputs)
        return self.blend_outputs(outputs, weights) if outputs[1:] else outputs[0]

    def blend_outputs(self, outputs: Sequence[Array], weights: Sequence[float]) -> Array:
        members = [_stack_logits(member, self.names) for member in outputs]
        logits = classes.ProbabilityBlender().blend_outputs(members, weights)
        ends = np.cumsum([len(output["logits"]) for output in outputs[0]])
        return np.array([{"logits": part.tolist()} for part in np.split(logits, ends[:-1])])

    def compute_loss(self, outputs: Array, targets: Targets, *, is_balanced: bool) -> float:
        logits = _stack_logits(outputs, self.names)
        return float(classes.compute_log_losses(logits, _flatten(targets)).mean())


class EntityF1(Metric):
    key, title, part_key = "entity_f1", "entity F1", "f1"

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(["entities"])
        self.names = names

    def compute_statistics(self, targets: Targets, predictions: Targets) -> Array:
        expected, actual = (
            [extract_entities([self.names[index] for index in tags]) for tags in sentences]
            for sentences in (targets, predictions)
        )
        counts = [[2 * len(a & b), len(a) + len(b)] for a, b in zip(expected, actual, strict=True)]
        return np.reshape(counts, (-1, 2, 1))

    def compute_part_scores(self, totals: Array) -> Array:
        """Predicting no entity where there is none is correct."""
        scores: Array = np.nan_to_num(super().compute_part_scores(totals), nan=1)
        return scores

    def get_chance_score(self, examples: Sequence[Example]) -> float:
        return 0.3

    def compute_confusion_matrix(self, targets: Targets, predictions: Targets) -> Array:
        return classes.count_confusions(len(self.names), _flatten(targets), _flatten(predictions))


@dataclass
class TokenClassificationTask(Task):
    assumed_order: list[str] | None = None

    key, data_keys = "tag", frozenset({"labels"})
    marker: ClassVar = {"kind": "tag"}

    def __post_init__(self) -> None:
        self.structured_encoder = WordEncoder(MAX_TRAINING_LENGTH)
        self.head, self.metric = TagHead(self.names, self.is_new), EntityF1(self.names)
        self.loss = TagLoss(len(self.names), self.assumed_order)
        self.decoder, self.blender = TagDecoder(self.names), TagBlender(self.names)
        self.consistency_loss = _compute_token_divergence
        self.context_policy = ContextPolicy(True, epoch_fraction=1 / 3, depth_fraction=2 / 3)

    @classmethod
    def from_source(cls, source: ModelSource) -> Self | None:
        is_tagger = source.head_class.endswith("ForTokenClassification")
        return cls(heads.read_output_names(source.config)) if is_tagger else None

    @classmethod
    def get_input_schema(cls, data: DataConfig) -> InputSchema:
        columns = [
            ColumnSpec(data.text_column or "tokens", ("words",), is_optional=True, is_nested=True),
            ColumnSpec("token lines", is_optional=True, is_nested=True),
        ]
        aliases = () if data.label_column else TAG_COLUMN_NAMES
        tags = ColumnSpec(data.label_column or "tags", aliases, is_nested=True)
        return InputSchema(columns, [tags], has_words=True)

    @classmethod
    def for_prediction(cls, source: ModelSource, data: DataConfig) -> Self:
        if not (task := cls.from_source(source)):
            raise create_missing_head_error(source, cls.key)
        return cls(rename_outputs(task.names, heads.read_label_names(source.config), data))

    @classmethod
    def for_training(
        cls,
        source: ModelSource,
        file: str,
        records: Sequence[Record],
        data: DataConfig,
        finetune: FinetuneConfig,
    ) -> tuple[Self, list[Any]]:
        word_records, word_counts = [], []
        for record in records:
            words = _parse_words(file, record, data)
            tags = _parse_list(file, record, record.cells[data.label_column or "tags"], "tags")
            if len(tags) != len(words):
                raise record.create_error(file, f"{len(words)} tokens have {len(tags)} tags.")
            locations = record.cells.get("token lines") or [
                f"{record.location}, token {number}" for number in range(1, len(words) + 1)
            ]
            word_records += [Record(*fields) for fields in zip(locations, words, tags, strict=True)]
            word_counts.append(len(words))
        task = cls(is_new=True) if finetune.new_head else cls.for_prediction(source, data)
        stored_names = heads.read_label_names(source.config)
        names, indices, order = encode_class_labels(
            file, word_records, data, task.names or None, stored_names, requires_all_classes=False
        )
        if all(map(str.isdecimal, names)):
            raise RepairError(f"The tags in {file} are numbers. Give their names in data.labels.")
        targets = [part.tolist() for part in np.split(indices, np.cumsum(word_counts)[:-1])]
        return replace(task, names=names, assumed_order=order), targets


def extract_entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """Return each entity's type, first word and last word. As in CoNLL, an I tag may begin one."""
    entities: list[tuple[str, int, int]] = []
    open_type = None
    for index, tag in enumerate(tags):
        prefix, entity_type = (
            match.groups() if (match := PREFIXED_TAG.fullmatch(tag)) else ("S", tag)
        )
        if prefix in "IEL" and entity_type == open_type:
            entities[-1] = entity_type, entities[-1][1], index
        elif tag != "O":
            entities.append((entity_type, index, index))
        open_type = entity_type if prefix in "BI" else None
    return set(entities)


def _compute_token_divergence(logits: "Tensor", reference: "Tensor", batch: Batch) -> "Tensor":
    divergences = reference.softmax(2) * (reference.log_softmax(2) - logits.log_softmax(2))
    return ((divergences.sum(2) * batch.attention_mask).sum(1) / batch.attention_mask.sum(1)).sum()


def _flatten(lists: Iterable[Iterable[int]]) -> list[int]:
    return list(chain.from_iterable(lists))


def _stack_logits(outputs: Iterable[Any], names: Sequence[str]) -> Array:
    return np.reshape([row for output in outputs for row in output["logits"]], (-1, len(names)))


def _locate_words(examples: Sequence[Example]) -> list[tuple[list[int], list[int]]]:
    """Return the batch rows and columns of each example's words, or of a plain text's tokens."""
    locations, first_row = [], 0
    for example in examples:
        positions = [range(len(example.ids))] if example.positions is None else example.positions
        rows = [first_row + index for index, columns in enumerate(positions) for _ in columns]
        locations.append((rows, _flatten(positions)))
        first_row += len(positions)
    return locations


def _parse_words(file: str, record: Record, data: DataConfig) -> list[str]:
    if (tokens := record.cells.get(data.text_column or "tokens")) is not None:
        return _parse_list(file, record, tokens, "tokens")
    # Tags belong to whitespace-separated words. Without tags, punctuation is split off.
    is_tagged = (data.label_column or "tags") in record.cells
    return record.text.split() if is_tagged else WORD.findall(record.text)


def _parse_list(file: str, record: Record, cell: Any, name: str) -> list[str]:
    if isinstance(items := parse_literal(file, record, cell), str):
        items = items.split()
    if not isinstance(items, list) or not all(isinstance(item, str | int) for item in items):
        raise record.create_error(file, f"the {name} should be a list of texts.")
    return [*map(str, items)]
