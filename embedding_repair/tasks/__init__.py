"""The tasks, one module each, and choosing among them. Nothing here imports torch."""

from collections.abc import Mapping
from typing import Any

from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.config import DataConfig, FinetuneConfig
from embedding_repair.core.task.base import Task
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.tasks import (
    classification,
    language_modeling,
    multi_label,
    multiple_choice,
    pronoun,
    question_answering,
    regression,
    sentence_embedding,
    span_classification,
    token_classification,
)

# A model gets the first task that recognizes its head.
TASKS: tuple[type[Task], ...] = (
    pronoun.PronounSpanTask,
    pronoun.PronounChoiceTask,
    pronoun.PronounAnswerTask,
    span_classification.SpanClassificationTask,
    regression.RegressionTask,
    classification.ClassificationTask,
    multi_label.MultiLabelTask,
    token_classification.TokenClassificationTask,
    question_answering.QuestionAnsweringTask,
    multiple_choice.MultipleChoiceTask,
    sentence_embedding.SentenceEmbeddingTask,
    language_modeling.Seq2SeqTask,
    language_modeling.MaskedLMTask,
    language_modeling.CausalLMTask,
    Task,
)
# Without `finetune.task`, a new head is the first of these that reads all the data settings.
DEFAULT_TASKS: tuple[type[Task], ...] = (
    classification.ClassificationTask,
    regression.RegressionTask,
    span_classification.SpanClassificationTask,
    multiple_choice.MultipleChoiceTask,
)


def detect_task(source: ModelSource) -> Task:
    """Return the task of the model's stored head."""
    return next(filter(None, (task_class.from_source(source) for task_class in TASKS)))


def select_task_class(
    source: ModelSource, data: DataConfig, finetune: FinetuneConfig
) -> type[Task]:
    """Return the task that the settings ask for, which by default is the stored head's."""
    if finetune.task:
        by_key = {task_class.key: task_class for task_class in TASKS if task_class.key}
        if finetune.task not in by_key:
            raise RepairError(f"finetune.task: expected one of {[*by_key]}, got {finetune.task!r}.")
        return by_key[finetune.task]
    keys = {
        key for task_class in DEFAULT_TASKS for key in task_class.data_keys if getattr(data, key)
    }
    candidates = [*(() if finetune.new_head else [type(detect_task(source))]), *DEFAULT_TASKS]
    return next(task_class for task_class in candidates if keys <= task_class.data_keys)


def restore_task(stored: Mapping[str, Any]) -> Task:
    """Return the task of `Task.to_json`, or of any record that contains `Task.identity`."""
    matches = (task_class for task_class in TASKS if task_class.marker.items() <= stored.items())
    return next(matches).from_json(stored)
