"""Single-label text classification, scored by macro-F1."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.checkpoint.vocabulary import Vocabulary
from embedding_repair.core.config import DataConfig, FinetuneConfig
from embedding_repair.core.examples import Array
from embedding_repair.core.task.base import Task, create_missing_head_error
from embedding_repair.core.task.head import ForwardResult
from embedding_repair.core.types import InputSchema, Record
from embedding_repair.tasks.common import classes, heads
from embedding_repair.tasks.common.labels import encode_class_labels, rename_outputs


class ClassificationHead(heads.SequenceHead):
    min_retained_dependence = classes.MIN_RETAINED_INFORMATION

    def measure_input_dependence(self, features: Array) -> float:
        return classes.compute_mutual_information(features)

    def compute_agreement(self, actual: ForwardResult, reference: ForwardResult) -> dict[str, Any]:
        return heads.compare_class_outputs(self, actual, reference)


@dataclass
class ClassificationTask(Task):
    token_ids: list[int] = field(default_factory=list)
    assumed_order: list[str] | None = None

    key, data_keys = "classify", frozenset({"labels"})
    marker: ClassVar = {"regression": False}

    def __post_init__(self) -> None:
        self.head = ClassificationHead(self.names, self.is_new, self.token_ids)
        self.loss = classes.CrossEntropyLoss(len(self.names), self.assumed_order)
        self.decoder, self.blender = classes.ClassDecoder(self.names), classes.ProbabilityBlender()
        self.metric = classes.MacroF1(self.names, requires_all_classes=not self.is_new)
        self.linear_model = classes.LogisticModel(len(self.names))

    @classmethod
    def from_source(cls, source: ModelSource) -> Self | None:
        if heads.read_problem_type(source) != heads.SINGLE_LABEL:
            return None
        token_ids = source.config.get(heads.TARGET_TOKENS_KEY) or []
        return cls(heads.read_output_names(source.config), token_ids=token_ids)

    @classmethod
    def get_input_schema(cls, data: DataConfig) -> InputSchema:
        return heads.get_pair_schema(data)

    @classmethod
    def for_prediction(cls, source: ModelSource, data: DataConfig) -> Self:
        if not (task := cls.from_source(source)):
            raise create_missing_head_error(source)
        stored_names = heads.read_label_names(source.config)
        return replace(task, names=rename_outputs(task.names, stored_names, data))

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
        stored_names = heads.read_label_names(source.config)
        labels = encode_class_labels(file, records, data, task.names or None, stored_names)
        return replace(task, names=labels.names, assumed_order=labels.assumed_order), labels.targets

    def bind_vocabulary(self, vocabulary: Vocabulary, finetune: FinetuneConfig) -> Self:
        token_ids = heads.allocate_target_tokens(self, vocabulary, finetune)
        return replace(self, token_ids=token_ids or self.token_ids)
