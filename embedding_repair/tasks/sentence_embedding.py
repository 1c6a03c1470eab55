"""Sentence embeddings, with the pooling of a sentence-transformers model.

The objective splits a text in two, and one half's embedding should retrieve the other's. Such an
example's outputs are the two embeddings, concatenated.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.checkpoint.vocabulary import Vocabulary
from embedding_repair.core.config import DataConfig, FinetuneConfig, SubmitConfig
from embedding_repair.core.examples import UNLIMITED_LENGTH, Array, Batch, Example, Targets
from embedding_repair.core.task.base import ContextPolicy, Task
from embedding_repair.core.task.decoder import Decoder
from embedding_repair.core.task.encoder import InputEncoder
from embedding_repair.core.task.head import ForwardResult, Head
from embedding_repair.core.task.loss import BoundLoss, Loss, LossConfig, SelfSupervisedObjective
from embedding_repair.core.task.metric import Metric
from embedding_repair.core.types import ModelInput
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.tasks.common.heads import collect_array

if TYPE_CHECKING:
    from torch import Tensor

# By their key in older configs, in the order in which they are concatenated.
POOLING_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
SUPPORTED_MODULES = ("Transformer", "Pooling", "Normalize")
# The inverse temperature with which sentence-transformers trains such models.
SIMILARITY_SCALE = 20.0


class PoolingHead(Head):
    min_retained_dependence = 0.7

    def __init__(self, modes: Sequence[str], normalizes: bool) -> None:
        self.modes, self.normalizes = modes, normalizes

    def extract_outputs(self, result: Any, batch: Batch) -> "Tensor":
        import torch

        states, mask = result.last_hidden_state, batch.attention_mask
        vectors: Tensor = torch.cat([_pool_states(mode, states, mask) for mode in self.modes], 1)
        vectors = torch.nn.functional.normalize(vectors) if self.normalizes else vectors
        return vectors.reshape(len(batch.indices), -1)

    def measure_input_dependence(self, features: Array) -> float:
        return float(_normalize_rows(features).var(0).sum())

    def compute_agreement(self, actual: ForwardResult, reference: ForwardResult) -> dict[str, Any]:
        first, second = (_normalize_rows(collect_array(self, side)) for side in (actual, reference))
        return {"cosine": (first * second).sum(1)}


class HalfMatchingObjective(SelfSupervisedObjective):
    def __init__(self, prefix_length: int, suffix_length: int) -> None:
        self.prefix_length, self.suffix_length = prefix_length, suffix_length

    def build_example(self, text: Example, seed: int = 0) -> Example:
        ids, start, end = text.ids, self.prefix_length, len(text.ids) - self.suffix_length
        middle = (start + end + 1) // 2
        halves = ids[:middle] + ids[end:], ids[:start] + ids[min(middle, end - 1) :]
        return Example.from_sequences([(half, None) for half in halves])._replace(group=text.group)


class ContrastiveLoss(Loss):
    def bind(self, targets: Targets, config: LossConfig) -> BoundLoss:
        def compute_loss(vectors: "Tensor", examples: Sequence[Example]) -> "Tensor":
            first, second = (half / half.norm(dim=1, keepdim=True) for half in vectors.chunk(2, 1))
            logits = SIMILARITY_SCALE * first @ second.T
            log_probabilities: Tensor = logits.log_softmax(0) + logits.log_softmax(1)
            return -log_probabilities.trace() / 2

        return BoundLoss(compute_loss)


class EmbeddingDecoder(Decoder):
    def decode_predictions(self, outputs: Array) -> list[Any]:
        """Return the reciprocal rank at which each text's first half retrieves its second."""
        first, second = map(_normalize_rows, np.split(outputs, 2, 1))
        cosines = first @ second.T
        return list((1 / (cosines >= cosines.diagonal()[:, None]).sum(1).clip(1)).tolist())

    def format_outputs(self, outputs: Array, inputs: Sequence[ModelInput]) -> list[Any]:
        return list(outputs.tolist())

    def get_columns(self, config: SubmitConfig) -> dict[str, type]:
        if config.top_k > 1 or config.probabilities:
            raise RepairError("submit.top_k and submit.probabilities need classes, not embeddings.")
        return {"embedding": list[float], "id": str}

    def build_rows(
        self, ids: Sequence[str], inputs: Sequence[ModelInput], outputs: Array, config: SubmitConfig
    ) -> list[list[Any]]:
        return [[*row] for row in zip(outputs.tolist(), ids, strict=True)]


class MeanReciprocalRank(Metric):
    key, title, part_key = "matching_mrr", "half-matching MRR", "mrr"

    def compute_statistics(self, targets: Targets, predictions: Targets) -> Array:
        return np.stack([predictions, np.ones(len(predictions))], 1)[..., None]

    def get_chance_score(self, examples: Sequence[Example]) -> float:
        return 0.2


@dataclass
class SentenceEmbeddingTask(Task):
    names: list[str] = field(default_factory=lambda: ["texts"])
    pooling_modes: list[str] = field(default_factory=lambda: ["mean"])
    normalizes: bool = False
    max_length: int = UNLIMITED_LENGTH
    unsupported_modules: list[str] = field(default_factory=list)
    prefix_length: int = 0
    suffix_length: int = 0

    marker: ClassVar = {"kind": "embed"}

    def __post_init__(self) -> None:
        self.text_encoder = InputEncoder(self.max_length)
        self.head, self.loss = PoolingHead(self.pooling_modes, self.normalizes), ContrastiveLoss()
        self.decoder, self.metric = EmbeddingDecoder(), MeanReciprocalRank(self.names)
        self.objective = HalfMatchingObjective(self.prefix_length, self.suffix_length)
        self.proxy_objective = self.objective
        self.consistency_loss, self.context_policy = _compute_cosine_distance, ContextPolicy(True)

    @classmethod
    def from_source(cls, source: ModelSource) -> Self | None:
        directories = {
            str(module.get("type")).rpartition(".")[2]: module.get("path", "")
            for module in source.read_optional_json("modules.json") or ()
        }
        if "Pooling" not in directories or source.is_language_model:
            return None
        pooling = source.read_optional_json(f"{directories['Pooling']}/config.json") or {}
        config = source.read_optional_json("sentence_bert_config.json") or {}
        modes = pooling.get("pooling_mode") or [
            mode for key, mode in POOLING_MODES.items() if pooling.get(f"pooling_mode_{key}")
        ]
        modes = [modes] if isinstance(modes, str) else modes
        supported_modes = [mode for mode in modes if mode in POOLING_MODES.values()]
        unsupported = [name for name in directories if name not in SUPPORTED_MODULES]
        return cls(
            pooling_modes=supported_modes or ["mean"],
            normalizes="Normalize" in directories,
            max_length=config.get("max_seq_length") or UNLIMITED_LENGTH,
            unsupported_modules=unsupported if modes and supported_modes == modes else ["Pooling"],
        )

    @classmethod
    def for_prediction(cls, source: ModelSource, data: DataConfig) -> Task:
        if not (task := cls.from_source(source)):
            return super().for_prediction(source, data)
        if task.unsupported_modules:
            raise RepairError(
                f"{source.name} has a {task.unsupported_modules[0]} module that we cannot run. It "
                "can be repaired here, but embed texts with sentence-transformers."
            )
        return task

    def bind_vocabulary(self, vocabulary: Vocabulary, finetune: FinetuneConfig) -> Self:
        prefix, suffix = vocabulary.sequences.prefix_ids, vocabulary.sequences.suffix_ids
        return replace(self, prefix_length=len(prefix), suffix_length=len(suffix))


def _compute_cosine_distance(vectors: "Tensor", reference: "Tensor", batch: Batch) -> "Tensor":
    norms = (vectors.norm(dim=1) * reference.norm(dim=1)).clamp_min(1e-30)
    distances: Tensor = 1 - (vectors * reference).sum(1) / norms
    return distances.sum()


def _pool_states(mode: str, states: "Tensor", mask: "Tensor") -> "Tensor":
    if mode == "max":
        return states.masked_fill(~mask[..., None], -np.inf).amax(1)
    ranks, counts = mask.cumsum(1) * mask, mask.sum(1, keepdim=True)
    weights = {
        "cls": ranks == 1,
        "lasttoken": ranks == counts,
        "mean": mask / counts,
        "mean_sqrt_len_tokens": mask / counts.sqrt(),
        "weightedmean": ranks / ranks.sum(1, keepdim=True),
    }
    return (weights[mode][..., None] * states).sum(1)


def _normalize_rows(vectors: Array) -> Array:
    normalized: Array = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-30)
    return normalized
