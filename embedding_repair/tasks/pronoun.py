"""Pronoun resolution in the format of the GAP data set: name A, name B or neither.

Three heads solve it in different ways, and their mean is better than each.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.checkpoint.vocabulary import Vocabulary
from embedding_repair.core.config import DataConfig, FinetuneConfig, SubmitConfig
from embedding_repair.core.examples import Array, Batch, Example, Targets
from embedding_repair.core.task.base import OutputCalibrator
from embedding_repair.core.task.head import ForwardResult
from embedding_repair.core.task.loss import BoundLoss, Loss, LossConfig
from embedding_repair.core.types import ColumnSpec, InputSchema, ModelInput, Record, normalize_name
from embedding_repair.tasks.common import classes, heads
from embedding_repair.tasks.multiple_choice import ChoiceHead
from embedding_repair.tasks.question_answering import EndpointHead
from embedding_repair.tasks.span_classification import (
    SpanClassificationTask,
    SpanEncoder,
    encode_near_spans,
    list_span_columns,
    parse_spans,
)

if TYPE_CHECKING:
    from torch import Tensor

COLUMNS, CLASSES, NEITHER = ("Pronoun", "A", "B"), ["A", "B", "NEITHER"], 2
BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
GENDERS = {
    **dict.fromkeys(("he", "him", "his", "himself"), "masculine"),
    **dict.fromkeys(("she", "her", "hers", "herself"), "feminine"),
}
# On each side of the pronoun, in the query about it. Exported heads depend on it.
QUERY_WORD_COUNT = 2
CALIBRATION_FRACTION = 0.15


class PronounEncoder(SpanEncoder):
    def read_input(self, file: str, record: Record, data: DataConfig) -> ModelInput:
        return {"text": record.text, "spans": parse_spans(file, record, COLUMNS)}

    def get_slice(self, model_input: Any) -> str:
        pronoun = model_input["text"][slice(*model_input["spans"][0])]
        return GENDERS.get(pronoun.casefold(), "other")


class PronounChoiceEncoder(PronounEncoder):
    def encode(
        self, vocabulary: Vocabulary, inputs: Sequence[Any], max_length: int | None
    ) -> list[Example]:
        sequences, examples = vocabulary.sequences, []
        for item in inputs:
            names = [item["text"][slice(*span)] for span in item["spans"][1:]]
            texts = [f"{_build_query(item)} is {name}" for name in (*names, "neither")]
            choices = [ids for ids, _ in sequences.encode_with_offsets(texts)]
            reserved_count = max(map(len, choices)) + sequences.pair_overhead
            ((ids, _),) = encode_near_spans(vocabulary, [item], max_length, reserved_count)
            pairs = [sequences.join_pair(ids, choice) for choice in choices]
            examples.append(Example.from_sequences(pairs))
        return examples


class PronounAnswerEncoder(PronounEncoder):
    def encode(
        self, vocabulary: Vocabulary, inputs: Sequence[Any], max_length: int | None
    ) -> list[Example]:
        sequences, examples = vocabulary.sequences, []
        queries = sequences.encode_with_offsets([*map(_build_query, inputs)])
        for item, (query, _) in zip(inputs, queries, strict=True):
            reserved_count = len(query) + sequences.pair_overhead
            ((ids, endpoints),) = encode_near_spans(vocabulary, [item], max_length, reserved_count)
            text_start = reserved_count - len(sequences.pair_layout.suffix)
            positions = (np.array(endpoints[1:]) + text_start).tolist()
            examples.append(Example(*sequences.join_pair(query, ids), positions=positions))
        return examples


class PronounAnswerHead(EndpointHead):
    def __init__(self, task: "PronounAnswerTask") -> None:
        super().__init__(task.is_new, task.to_json())
        self.regression = task.regression

    def collect_outputs(self, outputs: "Tensor", batch: Batch) -> list[Any]:
        features = []
        for logs, example in zip(outputs.log_softmax(1).cpu().numpy(), batch.examples, strict=True):
            name_maxima = [logs[first : last + 1].max(0) for first, last in example.positions]
            features.append(np.concatenate([*name_maxima, logs.max(0)]))
        if self.regression is None:
            return features
        with_intercept = np.column_stack([features, np.ones(len(features))])
        return list(with_intercept @ np.transpose(self.regression))

    def compute_agreement(self, actual: ForwardResult, reference: ForwardResult) -> dict[str, Any]:
        return heads.compare_class_outputs(self, actual, reference)


class NameSpanLoss(Loss):
    def has_training_target(self, example: Example) -> bool:
        """Where neither name is meant, the file does not give the true span."""
        return bool(example.target != NEITHER)

    def bind(self, targets: Targets, config: LossConfig) -> BoundLoss:
        def compute_loss(logits: "Tensor", examples: Sequence[Example]) -> "Tensor":
            endpoints = logits.new_tensor([item.positions[item.target] for item in examples]).long()
            return -logits.log_softmax(1).gather(1, endpoints[:, None]).sum() / 2

        return BoundLoss(compute_loss)


class PronounDecoder(classes.ClassDecoder):
    def requires_fp32(self, config: SubmitConfig) -> bool:
        return True

    def get_columns(self, config: SubmitConfig) -> dict[str, type]:
        return {"ID": str, **dict.fromkeys(CLASSES, float)}

    def build_rows(
        self, ids: Sequence[str], inputs: Sequence[ModelInput], outputs: Array, config: SubmitConfig
    ) -> list[list[Any]]:
        probabilities = classes.softmax(outputs).tolist()
        return [[row_id, *values] for row_id, values in zip(ids, probabilities, strict=True)]


class GapF1(classes.MacroF1):
    """The F1 over the names, each of which is or is not the referent."""

    key, title = "gap_f1", "GAP F1"
    default_output_scores = ("log_loss",)

    def __init__(self) -> None:
        super().__init__(CLASSES)
        self.parts = ["names"]

    def compute_statistics(self, targets: Targets, predictions: Targets) -> Array:
        by_class = super().compute_statistics(targets, predictions)
        statistics: Array = by_class[..., :NEITHER].sum(2, keepdims=True)
        return statistics

    def get_chance_score(self, examples: Sequence[Example]) -> float:
        return 0.55

    def score_slices(
        self, targets: Targets, predictions: Targets, slices: Sequence[str]
    ) -> dict[str, float]:
        statistics, scores = self.compute_statistics(targets, predictions), {}
        for gender in ("masculine", "feminine"):
            if (totals := statistics[[name == gender for name in slices]].sum(0)).any():
                scores[f"f1_{gender}"] = self.compute_part_scores(totals).item()
        if scores.get("f1_masculine") and "f1_feminine" in scores:
            scores["f1_ratio"] = scores["f1_feminine"] / scores["f1_masculine"]
        return scores

    def assign_strata(self, targets: Targets, slices: Sequence[str]) -> list[int]:
        return [*map(sorted(set(slices)).index, slices)]


class PronounSpanTask(SpanClassificationTask):
    """As span classification, of the pronoun and the two names."""

    key, data_keys = "pronoun_spans", frozenset({"labels"})
    marker: ClassVar = {"kind": "pronoun", "system": "spans"}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.structured_encoder = PronounEncoder(self.span_count)
        self.decoder, self.metric = PronounDecoder(self.names), GapF1()

    @classmethod
    def get_input_schema(cls, data: DataConfig) -> InputSchema:
        targets = [ColumnSpec(f"{name}-coref", (f"{name} coref",)) for name in COLUMNS[1:]]
        return InputSchema(list_span_columns(COLUMNS), targets)

    @classmethod
    def for_training(
        cls,
        source: ModelSource,
        file: str,
        records: Sequence[Record],
        data: DataConfig,
        finetune: FinetuneConfig,
    ) -> tuple[Self, list[int]]:
        task = cls(CLASSES, is_new=True, span_count=len(COLUMNS))
        if not finetune.new_head:
            task = cls.for_prediction(source, data)
        return task, [_parse_class(file, record) for record in records]


class PronounChoiceTask(PronounSpanTask):
    """As multiple choice: the words around the pronoun "is" A, B or neither."""

    key = "pronoun_choose"
    marker: ClassVar = {"kind": "pronoun", "system": "choose"}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.structured_encoder = PronounChoiceEncoder(self.span_count)
        self.head = ChoiceHead(self.names, self.is_new, self.to_json())


@dataclass
class PronounAnswerTask(PronounSpanTask):
    """As extractive question answering, with the words around the pronoun as the question.

    `regression` maps the logits at the two names to class logits: one row of weights for each
    class, with the intercept last. Until it is fitted, the outputs are its features.
    """

    regression: list[list[float]] | None = None

    key = "pronoun_answer"
    marker: ClassVar = {"kind": "pronoun", "system": "answer"}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.structured_encoder = PronounAnswerEncoder(self.span_count)
        self.head, self.loss = PronounAnswerHead(self), NameSpanLoss()
        self.calibrator = OutputCalibrator(CALIBRATION_FRACTION, self._fit_regression)

    def _fit_regression(self, outputs: Array, targets: Targets) -> Self:
        from sklearn.linear_model import LogisticRegression

        # Swapping the names doubles the rows, and one mean row for each class keeps all three.
        swapped = [{0: 1, 1: 0}.get(target, target) for target in targets]
        features = [*outputs, *outputs[:, [2, 3, 0, 1, 4, 5]], *[outputs.mean(0)] * len(CLASSES)]
        model = LogisticRegression(max_iter=1000).fit(features, [*targets, *swapped, 0, 1, NEITHER])
        return replace(self, regression=np.column_stack([model.coef_, model.intercept_]).tolist())


def _parse_class(file: str, record: Record) -> int:
    flags = []
    for column in (f"{name}-coref" for name in COLUMNS[1:]):
        if (cell := normalize_name(record.cells[column])) not in BOOLEANS:
            problem = f"{column} is {cell[:40]!r}, where TRUE or FALSE should be."
            raise record.create_error(file, problem)
        flags.append(BOOLEANS[cell])
    if all(flags):
        raise record.create_error(file, "A-coref and B-coref are both true.")
    return [*flags, True].index(True)


def _build_query(model_input: Any) -> str:
    text, (start, end) = model_input["text"], model_input["spans"][0]
    before, after = re.findall(r"\S+\s*", text[:start]), re.findall(r"\s*\S+", text[end:])
    return "".join([*before[-QUERY_WORD_COUNT:], text[start:end], *after[:QUERY_WORD_COUNT]])
