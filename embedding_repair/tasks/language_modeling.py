"""Causal, masked and encoder-decoder language models, scored by perplexity.

An example's outputs are its summed loss and its number of predicted tokens.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.checkpoint.vocabulary import Vocabulary
from embedding_repair.core.config import FinetuneConfig
from embedding_repair.core.examples import IGNORE_INDEX, Array, Batch, Example, Targets
from embedding_repair.core.task.base import Task
from embedding_repair.core.task.decoder import Decoder
from embedding_repair.core.task.head import ForwardResult, Head
from embedding_repair.core.task.loss import (
    LanguageObjective,
    compute_token_losses,
    compute_unigram_entropy,
)
from embedding_repair.core.task.metric import Metric
from embedding_repair.tasks.common.heads import compare_logits

if TYPE_CHECKING:
    from torch import Tensor

# Keeps a ruined model's perplexity finite.
MAX_LOSS = 60.0
# A model is at chance level above this fraction of the unigram entropy. Few texts understate the
# entropy, so there is a floor. A model that can copy a text at all stays below the last value.
CHANCE_ENTROPY_FRACTION, MIN_CHANCE_PERPLEXITY, COPYING_CHANCE_PERPLEXITY = 0.8, 200.0, 20.0
# The least harm that counts: as a fraction of the perplexity, and for a poor model as a loss ratio.
MIN_HARM, GROSS_LOSS_RATIO = 0.01, 1.25
# Part of the definition of a masked model's perplexity.
MASK_RATE = 0.2
FEATURE_COUNT = 256


class LanguageModelHead(Head):
    def __init__(self, auto_class_name: str) -> None:
        self.auto_class_name = auto_class_name

    def extract_outputs(self, result: Any, batch: Batch) -> "Tensor":
        import torch

        assert batch.labels is not None
        losses = compute_token_losses(result.logits, batch.labels)
        return torch.stack([losses.sum(1), (batch.labels != IGNORE_INDEX).sum(1)], 1)

    def extract_features(self, result: Any, batch: Batch) -> "Tensor":
        """Return a sample of the logits, centered: the full vocabulary would take gigabytes."""
        logits: Tensor = result.logits[..., :: result.logits.shape[2] // FEATURE_COUNT + 1]
        return logits - logits.median(2, keepdim=True).values

    def compute_agreement(self, actual: ForwardResult, reference: ForwardResult) -> dict[str, Any]:
        sides, labels = (actual.result.logits, reference.result.logits), actual.batch.labels
        assert labels is not None
        has_label, size = labels != IGNORE_INDEX, min(logits.shape[2] for logits in sides)
        losses = [compute_token_losses(logits, labels)[has_label] for logits in sides]
        agreement = compare_logits(*(logits[has_label][:, :size] for logits in sides))
        return agreement | {"loss": losses[0], "reference_loss": losses[1]}

    def summarize_agreement(self, means: dict[str, float]) -> dict[str, float]:
        actual, reference = (
            math.exp(min(means.pop(key), MAX_LOSS)) for key in ("loss", "reference_loss")
        )
        perplexities = {"perplexity": actual, "reference_perplexity": reference}
        return perplexities | {"perplexity_ratio": actual / reference} | means


class Seq2SeqHead(LanguageModelHead):
    def build_inputs(self, batch: Batch, config: Any) -> dict[str, Any]:
        assert batch.labels is not None
        start_id = getattr(config, "decoder_start_token_id", None)
        shifted = batch.labels.masked_fill(batch.labels == IGNORE_INDEX, batch.pad_id).roll(1, 1)
        shifted[:, 0] = batch.pad_id if start_id is None else start_id
        return batch.model_inputs | {"decoder_input_ids": shifted}


class NextTokenObjective(LanguageObjective):
    def build_example(self, text: Example, seed: int = 0) -> Example:
        return text._replace(labels=[*text.ids[1:], IGNORE_INDEX])


class MaskedTokenObjective(LanguageObjective):
    def __init__(self, mask_id: int, boundary_ids: Sequence[int]) -> None:
        self.mask_id, self.boundary_ids = mask_id, boundary_ids

    def build_example(self, text: Example, seed: int = 0) -> Example:
        ids, labels = list(text.ids), [IGNORE_INDEX] * len(text.ids)
        indices = [index for index, token_id in enumerate(ids) if token_id not in self.boundary_ids]
        count = max(round(MASK_RATE * len(indices)), min(len(indices), 1))
        for index in random.Random(hash((*ids, seed))).sample(indices, count):
            ids[index], labels[index] = self.mask_id, ids[index]
        return text._replace(ids=ids, labels=labels)

    def get_query_token_id(self, source: ModelSource) -> int | None:
        return self.mask_id


class CopyingObjective(LanguageObjective):
    def build_example(self, text: Example, seed: int = 0) -> Example:
        return text._replace(labels=text.ids)

    def build_open_example(self, text: Example) -> Example:
        middle = len(text.ids) // 2
        return Example(text.ids[:middle] + text.ids[-1:], labels=text.ids[middle:])

    def get_query_token_id(self, source: ModelSource) -> int | None:
        return source.config.get("decoder_start_token_id")


class LossDecoder(Decoder):
    def decode_predictions(self, outputs: Array) -> list[Any]:
        losses, counts = outputs.T
        return list(np.stack([np.fmin(losses, MAX_LOSS * counts), counts], 1).tolist())


class Perplexity(Metric):
    key = title = part_key = "perplexity"
    sign = -1

    def compute_statistics(self, targets: Targets, predictions: Targets) -> Array:
        return np.array(predictions)[..., None]

    def compute_part_scores(self, totals: Array) -> Array:
        perplexity: Array = np.exp(totals[..., 0, :] / totals[..., 1, :].clip(1))
        return perplexity

    def get_chance_score(self, examples: Sequence[Example]) -> float:
        entropy = compute_unigram_entropy(examples)
        return max(math.exp(CHANCE_ENTROPY_FRACTION * entropy), MIN_CHANCE_PERPLEXITY)

    def get_tolerance(self, score: float, *, is_poor: bool = False) -> float:
        # A repaired token takes some probability from every text that does not contain it.
        return math.pow(score, GROSS_LOSS_RATIO) - score if is_poor else MIN_HARM * score

    def format_score(self, score: float, sign: str = "") -> str:
        return f"{score:{sign},.1f}" if abs(score) < 1e6 else f"{score:{sign}.1e}"


class CopyingPerplexity(Perplexity):
    title = "copying perplexity"

    def get_chance_score(self, examples: Sequence[Example]) -> float:
        return COPYING_CHANCE_PERPLEXITY


@dataclass
class CausalLMTask(Task):
    names: list[str] = field(default_factory=lambda: ["tokens"])

    marker: ClassVar = {"kind": "causal_lm"}

    def __post_init__(self) -> None:
        self.head, self.generator = LanguageModelHead("AutoModelForCausalLM"), _generate_tokens
        self.objective = self.language_objective = NextTokenObjective()
        self.decoder, self.metric = LossDecoder(), Perplexity(self.names)

    @classmethod
    def from_source(cls, source: ModelSource) -> Self | None:
        return cls() if source.is_language_model else None


@dataclass
class MaskedLMTask(Task):
    names: list[str] = field(default_factory=lambda: ["tokens"])
    mask_id: int = 0
    boundary_ids: list[int] = field(default_factory=list)

    marker: ClassVar = {"kind": "masked_lm"}

    def __post_init__(self) -> None:
        self.head = LanguageModelHead("AutoModelForMaskedLM")
        self.language_objective = MaskedTokenObjective(self.mask_id, self.boundary_ids)
        self.objective = self.language_objective
        self.decoder, self.metric = LossDecoder(), Perplexity(self.names)

    @classmethod
    def from_source(cls, source: ModelSource) -> Self | None:
        is_masked = source.is_language_model and source.head_class.endswith("ForMaskedLM")
        return cls() if is_masked else None

    def bind_vocabulary(self, vocabulary: Vocabulary, finetune: FinetuneConfig) -> Self:
        mask_id = vocabulary.tokenizer.mask_token_id or 0
        return replace(self, mask_id=mask_id, boundary_ids=vocabulary.sequences.boundary_ids)


@dataclass
class Seq2SeqTask(Task):
    names: list[str] = field(default_factory=lambda: ["tokens"])

    marker: ClassVar = {"kind": "seq2seq"}

    def __post_init__(self) -> None:
        self.head = Seq2SeqHead("AutoModelForSeq2SeqLM")
        self.objective = self.language_objective = self.proxy_objective = CopyingObjective()
        self.decoder, self.metric = LossDecoder(), CopyingPerplexity(self.names)

    @classmethod
    def from_source(cls, source: ModelSource) -> Self | None:
        is_seq2seq = source.is_language_model and source.config.get("is_encoder_decoder")
        return cls() if is_seq2seq else None


def _generate_tokens(
    model: Any, prompts: "Tensor", count: int, seed: int | None
) -> list[list[int]]:
    import torch
    from transformers import GenerationConfig

    from embedding_repair.core.utils.seeding import seed_generators

    max_length = getattr(model.config, "max_position_embeddings", None) or math.inf
    # The model's own settings would ban tokens or stop early.
    model.generation_config = GenerationConfig()
    with seed_generators(seed or 0, model.device):
        sequences = model.generate(
            prompts.to(model.device),
            attention_mask=torch.ones_like(prompts, device=model.device),
            max_new_tokens=max(min(count, max_length - prompts.shape[1]), 1),
            do_sample=seed is not None,
            use_cache=True,
        )
    return list(sequences.tolist())
