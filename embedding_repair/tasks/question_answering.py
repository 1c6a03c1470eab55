"""Extractive question answering, scored by the F1 of the answer's words.

A target lists the true answers, each as [start, end, words]. The words are numbers that mean
something only within one context, so that scores can be logged without any text. An example's
outputs are a dict of its best `answers` in that format, and their `probabilities`.
"""

import re
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.checkpoint.vocabulary import Vocabulary
from embedding_repair.core.config import DataConfig, FinetuneConfig, SubmitConfig
from embedding_repair.core.examples import Array, Batch, Example, Targets
from embedding_repair.core.task.base import ContextPolicy, Task, create_missing_head_error
from embedding_repair.core.task.decoder import Blender, Decoder
from embedding_repair.core.task.encoder import InputEncoder
from embedding_repair.core.task.head import ForwardResult
from embedding_repair.core.task.loss import BoundLoss, Loss, LossConfig
from embedding_repair.core.task.metric import Metric
from embedding_repair.core.types import ColumnSpec, InputSchema, ModelInput, Record, parse_literal
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.tasks.common import heads
from embedding_repair.tasks.common.offsets import find_overlapping_tokens, parse_span

if TYPE_CHECKING:
    from torch import Tensor

# The length that such models are trained on. Windows overlap by a third.
WINDOW_LENGTH, OVERLAP_DIVISOR = 384, 3
MAX_ANSWER_LENGTH, ANSWER_COUNT = 30, 10
REMOVE_PUNCTUATION = str.maketrans("", "", string.punctuation)
NO_ANSWER: list[Any] = [0, 0, []]
PADDING_LOGIT, MIN_PROBABILITY = -1e4, 1e-6
# The key of the probabilities in stored logits.
PROBABILITIES = "chances"


class QuestionEncoder(InputEncoder):
    """`positions` holds the `context`, its `start` in each window, and each window's `offsets`."""

    def read_input(self, file: str, record: Record, data: DataConfig) -> ModelInput:
        if not (question := record.cells[data.pair_column or "question"]).strip():
            raise record.create_error(file, "the question is empty.")
        return {"text": record.text, "question": question}

    def encode(
        self, vocabulary: Vocabulary, inputs: Sequence[Any], max_length: int | None
    ) -> list[Example]:
        sequences, examples = vocabulary.sequences, []
        length = sequences.clamp_length(max_length or WINDOW_LENGTH) - sequences.pair_overhead
        questions, contexts = (
            sequences.encode_with_offsets([item[key] for item in inputs])
            for key in ("question", "text")
        )
        for item, (question, _), (ids, offsets) in zip(inputs, questions, contexts, strict=True):
            question = question[: length // 2]
            size = max(length - len(question), 1)
            stride = size - size // OVERLAP_DIVISOR
            starts = range(0, max(len(ids) - size, 0) + stride, stride)
            positions = {
                "context": item["text"],
                "start": len(question)
                + sequences.pair_overhead
                - len(sequences.pair_layout.suffix),
                "offsets": [offsets[start : start + size] for start in starts],
            }
            windows = [sequences.join_pair(question, ids[start : start + size]) for start in starts]
            examples.append(Example.from_sequences(windows)._replace(positions=positions))
        return examples

    def count_truncated(
        self, vocabulary: Vocabulary, inputs: Sequence[Any], max_length: int | None
    ) -> int:
        return 0


class EndpointHead(heads.LinearHead):
    """Its outputs are logits by [sequence, token, start or end]."""

    auto_class_name = "AutoModelForQuestionAnswering"

    def __init__(self, is_new: bool, stored_task: Any = None) -> None:
        super().__init__(heads.build_placeholder_names(2), is_new, stored_task)

    def extract_outputs(self, result: Any, batch: Batch) -> "Tensor":
        import torch

        logits = torch.stack([result.start_logits, result.end_logits], 2)
        return logits.masked_fill(~batch.attention_mask[..., None], PADDING_LOGIT)


class AnswerHead(EndpointHead):
    problem_type = None

    def __init__(self, is_new: bool, may_abstain: bool) -> None:
        super().__init__(is_new)
        self.may_abstain = may_abstain

    def collect_outputs(self, outputs: "Tensor", batch: Batch) -> list[Any]:
        windows = iter(heads.convert_to_numpy(outputs))
        return [
            self._rank_answers(item.positions, [next(windows) for _ in item.positions["offsets"]])
            for item in batch.examples
        ]

    def compute_agreement(self, actual: ForwardResult, reference: ForwardResult) -> dict[str, Any]:
        predictions, targets = (
            AnswerDecoder().decode_predictions(heads.collect_array(self, forward))
            for forward in (actual, reference)
        )
        f1_scores, matches = np.transpose([*map(_score_answer, targets, predictions)])
        return {"agreement": matches, AnswerF1.key: f1_scores}

    def _rank_answers(self, positions: dict[str, Any], windows: list[Array]) -> dict[str, Any]:
        """A span's score is the sum of its two logits, in the window where that is highest."""
        scores: dict[tuple[int, int], float] = {}
        for logits, offsets in zip(windows, positions["offsets"], strict=True):
            start_logits, end_logits = logits[positions["start"] :][: len(offsets)].T
            lengths = np.arange(len(offsets)) - np.arange(len(offsets))[:, None]
            starts, ends = ((lengths >= 0) & (lengths < MAX_ANSWER_LENGTH)).nonzero()
            sums = start_logits[starts] + end_logits[ends]
            for index in np.argsort(-sums, stable=True)[:ANSWER_COUNT]:
                span = offsets[starts[index]][0], offsets[ends[index]][1]
                scores[span] = max(scores.get(span, -np.inf), sums[index])
        if self.may_abstain or not scores:
            # The first token stands for no answer, which every window must favor.
            scores[0, 0] = min(logits[0].sum() for logits in windows)
        spans = sorted(scores, key=scores.__getitem__, reverse=True)[:ANSWER_COUNT]
        odds = np.exp([scores[span] - scores[spans[0]] for span in spans])
        answers = _encode_answers(positions["context"], spans)
        return {"answers": answers, PROBABILITIES: (odds / odds.sum()).tolist()}


class EndpointLoss(Loss):
    def bind(self, targets: Targets, config: LossConfig) -> BoundLoss:
        def compute_loss(logits: "Tensor", examples: Sequence[Example]) -> "Tensor":
            by_example = [*map(_find_endpoints, examples)]
            indices = logits.new_tensor([pair for pairs in by_example for pair in pairs]).long()
            weights = logits.new_tensor([1 / len(pairs) for pairs in by_example for _ in pairs])
            return -logits.log_softmax(1).gather(1, indices[:, None]).mean((1, 2)) @ weights

        return BoundLoss(compute_loss)


class AnswerDecoder(Decoder):
    def decode_predictions(self, outputs: Array) -> list[Any]:
        return [output["answers"][:1] for output in outputs]

    def format_targets(self, targets: Targets, inputs: Sequence[Any]) -> list[Any]:
        pairs = zip(targets, inputs, strict=True)
        return [item["text"][answers[0][0] : answers[0][1]] for answers, item in pairs]

    def compute_confidence(self, outputs: Array) -> Array:
        return np.array([output[PROBABILITIES][0] for output in outputs])

    def get_columns(self, config: SubmitConfig) -> dict[str, type]:
        if config.top_k > 1:
            raise RepairError("submit.top_k needs classes, not answers to questions.")
        probability = {"probability": float} if config.probabilities else {}
        return {"answer": str, "id": str, "start": int, "end": int, **probability}

    def build_rows(
        self, ids: Sequence[str], inputs: Sequence[ModelInput], outputs: Array, config: SubmitConfig
    ) -> list[list[Any]]:
        texts, count = self.format_outputs(outputs, inputs), int(config.probabilities)
        return [
            [text, row_id, *output["answers"][0][:2], *output[PROBABILITIES][:count]]
            for text, row_id, output in zip(texts, ids, outputs, strict=True)
        ]


class AnswerBlender(Blender):
    def average_outputs(self, outputs: Sequence[Array]) -> Array:
        return self.blend_outputs(outputs, [1 / len(outputs)] * len(outputs))

    def blend_outputs(self, outputs: Sequence[Array], weights: Sequence[float]) -> Array:
        blended = []
        for members in zip(*outputs, strict=True):
            totals: Counter[tuple[Any, ...]] = Counter()
            for member, weight in zip(members, weights, strict=True):
                pairs = zip(member["answers"], member[PROBABILITIES], strict=True)
                for (start, end, words), probability in pairs:
                    totals[start, end, *words] += weight * probability
            best = totals.most_common(ANSWER_COUNT)
            answers = [[start, end, words] for (start, end, *words), _ in best]
            blended.append({"answers": answers, PROBABILITIES: [total for _, total in best]})
        return np.array(blended)

    def compute_loss(self, outputs: Array, targets: Targets, *, is_balanced: bool) -> float:
        likelihoods = [
            np.dot(
                output[PROBABILITIES],
                [_score_answer(target, [answer])[1] for answer in output["answers"]],
            )
            for output, target in zip(outputs, targets, strict=True)
        ]
        return float(-np.log(np.add(likelihoods, MIN_PROBABILITY)).mean())


class AnswerF1(Metric):
    key, title, part_key = "answer_f1", "answer F1", "f1"

    def compute_statistics(self, targets: Targets, predictions: Targets) -> Array:
        return np.array([[[f1], [1]] for f1, _ in map(_score_answer, targets, predictions)])

    def get_chance_score(self, examples: Sequence[Example]) -> float:
        return 0.25

    def score_slices(
        self, targets: Targets, predictions: Targets, slices: Sequence[str]
    ) -> dict[str, float]:
        matches = [is_match for _, is_match in map(_score_answer, targets, predictions)]
        return {"exact_match": float(np.mean(matches))}


@dataclass
class QuestionAnsweringTask(Task):
    may_abstain: bool = False

    key = "answer"
    marker: ClassVar = {"kind": "answer"}

    def __post_init__(self) -> None:
        self.structured_encoder = QuestionEncoder(WINDOW_LENGTH)
        self.head, self.loss = AnswerHead(self.is_new, self.may_abstain), EndpointLoss()
        self.decoder, self.blender = AnswerDecoder(), AnswerBlender()
        self.metric, self.context_policy = AnswerF1(self.names), ContextPolicy(True)

    @classmethod
    def from_source(cls, source: ModelSource) -> Self | None:
        suffixes = "ForQuestionAnswering", "ForQuestionAnsweringSimple"
        return cls(["answers"]) if source.head_class.endswith(suffixes) else None

    @classmethod
    def get_input_schema(cls, data: DataConfig) -> InputSchema:
        aliases = () if data.label_column else ("answer", "answer text")
        targets = [
            ColumnSpec(data.label_column or "answers", aliases, is_nested=True),
            ColumnSpec("answer_start", ("start",), is_optional=True),
        ]
        question = ColumnSpec(data.pair_column or "question")
        return InputSchema([question], targets, ("context", "passage"))

    @classmethod
    def for_prediction(cls, source: ModelSource, data: DataConfig) -> Self:
        if not cls.from_source(source):
            raise create_missing_head_error(source, cls.key)
        return cls(["answers"], may_abstain=data.unanswerable)

    @classmethod
    def for_training(
        cls,
        source: ModelSource,
        file: str,
        records: Sequence[Record],
        data: DataConfig,
        finetune: FinetuneConfig,
    ) -> tuple[Self, list[Any]]:
        task = cls(["answers"], is_new=True, may_abstain=data.unanswerable)
        if not finetune.new_head:
            task = cls.for_prediction(source, data)
        return task, [_parse_answers(file, record, data) for record in records]


def _find_endpoints(example: Example) -> list[list[int]]:
    """Return the first answer's first and last token in each window, or 0 if it is cut off."""
    span, start = example.target[0], example.positions["start"]
    by_window = [find_overlapping_tokens(offsets, span) for offsets in example.positions["offsets"]]
    token_count = max(map(len, by_window))
    return [
        [start + tokens[0], start + tokens[-1]] if tokens and len(tokens) == token_count else [0, 0]
        for tokens in by_window
    ]


def _parse_answers(file: str, record: Record, data: DataConfig) -> list[Any]:
    cell = record.cells[data.label_column or "answers"]
    # An answer such as [1] is a text if the context contains it.
    is_text = isinstance(cell, str) and cell in record.text
    match cell if is_text else parse_literal(file, record, cell):
        case {"text": list(texts), "answer_start": list(starts)} if len(texts) == len(starts):
            pairs = list(zip(texts, starts, strict=True))
        case {"text": str(text)} as answer:
            pairs = [(text, answer.get("answer_start"))]
        case list(answers) if all(isinstance(answer, dict) for answer in answers):
            pairs = [(answer.get("text"), answer.get("answer_start")) for answer in answers]
        case list(texts):
            pairs = [(text, None) for text in texts]
        case text:
            pairs = [(text, record.cells.get("answer_start"))]
    spans = []
    for text, start in pairs:
        if not isinstance(text, str):
            raise record.create_error(file, "each answer should be a text, with any answer_start.")
        if not text.strip():
            continue
        if start in (None, "") and (start := record.text.find(text)) < 0:
            raise record.create_error(file, f"the answer {text[:40]!r} is not in its context.")
        spans.append(parse_span(file, record, "the answer", start, content=text))
    if not (spans or data.unanswerable):
        raise record.create_error(
            file, "the answer is missing. If some questions have none, set data.unanswerable=true."
        )
    return _encode_answers(record.text, spans) or [NO_ANSWER]


def _encode_answers(context: str, spans: Sequence[Sequence[int]]) -> list[Any]:
    """Normalize the words as SQuAD does, and encode each by its first offset and its length."""
    normalized, answers = context.lower().translate(REMOVE_PUNCTUATION), []
    for start, end in spans:
        text = context[start:end]
        words = re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(REMOVE_PUNCTUATION)).split()
        # Some tokenizers count the space before a word as part of it.
        start += len(text) - len(text.lstrip())
        answers.append([start, end, [1000 * normalized.find(word) + len(word) for word in words]])
    return answers


def _score_answer(target: list[Any], prediction: list[Any]) -> tuple[float, bool]:
    """Return the best F1 against any true answer, and whether one matches exactly."""
    words = prediction[0][2]
    f1 = max(
        2 * (Counter(words) & Counter(true)).total() / len(words + true) if words + true else 1
        for *_, true in target
    )
    return f1, any(words == true for *_, true in target)
