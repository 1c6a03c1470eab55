"""Heads that end in a linear layer, which a new one can replace."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.checkpoint.vocabulary import Vocabulary
from embedding_repair.core.config import DataConfig, FinetuneConfig
from embedding_repair.core.examples import Array, Batch, Example
from embedding_repair.core.task.base import Task
from embedding_repair.core.task.head import ForwardResult, Head
from embedding_repair.core.types import ColumnSpec, InputSchema, normalize_name
from embedding_repair.core.utils.errors import RepairError

if TYPE_CHECKING:
    from torch import Tensor

# In a model's config: the tokens, inserted after a text's first, at which the outputs are read.
TARGET_TOKENS_KEY = "target_token_ids"
# In a model's config: the stored task of a head that its transformers class does not identify.
STORED_TASK_KEY = "embedding_repair_head"
SINGLE_LABEL, INITIALIZER_STD = "single_label_classification", 0.02


class LinearHead(Head):
    """Has one output for each of `names`. `stored_task` is written into a new head's config."""

    problem_type: str | None = SINGLE_LABEL

    def __init__(self, names: Sequence[str], is_new: bool, stored_task: Any = None) -> None:
        self.names, self.is_new, self.stored_task = names, is_new, stored_task

    @property
    def config_overrides(self) -> dict[str, Any]:
        overrides = {
            "id2label": dict(enumerate(self.names)),
            "label2id": {name: index for index, name in enumerate(self.names)},
            "problem_type": self.problem_type,
        }
        return overrides if self.is_new else {}

    def select_required_keys(self, model: Any, keys: list[str]) -> list[str]:
        if not self.is_new:
            return keys
        # A new head brings its own pooler.
        base_keys = [key for key in keys if key.startswith(f"{model.base_model_prefix}.")]
        return super().select_required_keys(model, base_keys)

    def initialize(self, model: Any) -> None:
        # A stored head with as many outputs has been loaded, but they meant other things.
        layer = find_output_layer(model)
        layer.weight.data.normal_(std=INITIALIZER_STD)
        if layer.bias is not None:
            layer.bias.data.zero_()
        setattr(model.config, TARGET_TOKENS_KEY, [*self.added_tokens])
        if self.stored_task or hasattr(model.config, STORED_TASK_KEY):
            stored_task = self.stored_task and self.stored_task | {"is_new": False}
            setattr(model.config, STORED_TASK_KEY, stored_task)
        if (row_count := max(self.added_tokens, default=0) + 1) > _count_rows(model):
            model.resize_token_embeddings(row_count, mean_resizing=False)

    def extract_outputs(self, result: Any, batch: Batch) -> "Tensor":
        logits: Tensor = result.logits
        return logits


class SequenceHead(LinearHead):
    """Has outputs for a whole text. With `token_ids`, each is read at an added token of its own."""

    def __init__(self, names: Sequence[str], is_new: bool, token_ids: list[int]) -> None:
        super().__init__(names, is_new)
        self.token_ids = token_ids
        self.auto_class_name = f"AutoModelFor{'Token' if token_ids else 'Sequence'}Classification"

    @property
    def added_tokens(self) -> dict[int, str]:
        tokens = {token_id: f"[TARGET_{index}]" for index, token_id in enumerate(self.token_ids)}
        return tokens if self.is_new else {}

    def prepare_example(self, example: Example, config: Any) -> Example:
        if not self.token_ids:
            return example
        # Two positions go to the special tokens, and in RoBERTa two more to padding.
        max_length = config.max_position_embeddings - 4 - len(self.token_ids)

        def insert_after_first(values: list[int], inserted: list[int]) -> list[int]:
            return [values[0], *inserted, *values[1:-1][:max_length], values[-1]]

        return example._replace(
            ids=insert_after_first(example.ids, self.token_ids),
            segments=example.segments
            and insert_after_first(example.segments, [0] * len(self.token_ids)),
        )

    def extract_outputs(self, result: Any, batch: Batch) -> "Tensor":
        logits: Tensor = result.logits
        return logits[:, 1:].diagonal(dim1=1, dim2=2) if self.token_ids else logits


def get_pair_schema(data: DataConfig) -> InputSchema:
    return InputSchema([ColumnSpec(data.pair_column)] if data.pair_column else [])


def allocate_target_tokens(
    task: Task, vocabulary: Vocabulary, finetune: FinetuneConfig
) -> list[int]:
    """Return the ids of the tokens that `finetune.target_tokens` adds for a new head."""
    count = len(task.names) if task.is_new and finetune.target_tokens else 0
    return [len(vocabulary.tokens) + index for index in range(count)]


def convert_to_numpy(outputs: "Tensor") -> Array:
    """For a head that selects among its outputs, after which NaN would no longer show."""
    if np.isnan(values := outputs.cpu().double().numpy()).any():
        raise RepairError("The model outputs NaN. `embedding-repair detect` says why.")
    return values


def compare_class_outputs(head: Head, *sides: ForwardResult) -> dict[str, "Tensor"]:
    import torch

    return compare_logits(*(torch.tensor(collect_array(head, side)) for side in sides))


def collect_array(head: Head, forward: ForwardResult) -> Array:
    return np.array(head.collect_outputs(head.extract_outputs(*forward), forward.batch))


def compare_logits(actual: "Tensor", reference: "Tensor") -> dict[str, "Tensor"]:
    """Return whether each row has the same argmax, and its KL divergence from `reference`."""
    actual, reference = actual.log_softmax(1), reference.log_softmax(1)
    return {
        "agreement": actual.argmax(1) == reference.argmax(1),
        "divergence": (reference.exp() * (reference - actual)).nan_to_num(0).sum(1),
    }


def find_output_layer(model: Any) -> Any:
    base_modules = set(model.base_model.modules())
    layers = (module for module in model.modules() if hasattr(module, "out_features"))
    return [layer for layer in layers if layer not in base_modules][-1]


def read_label_names(config: Mapping[str, Any]) -> list[str] | None:
    """Return the outputs' names in order, or None if `id2label` has only placeholders."""
    id2label = config.get("id2label") or {}
    names = [str(id2label[index]) for index in sorted(id2label, key=int)]
    return None if all(re.fullmatch(r"LABEL_\d+", name) for name in names) else names


def read_output_names(config: Mapping[str, Any]) -> list[str]:
    count = len(config.get("id2label") or ()) or int(config.get("num_labels") or 2)
    return read_label_names(config) or build_placeholder_names(count)


def build_placeholder_names(count: int) -> list[str]:
    return [f"LABEL_{index}" for index in range(count)]


def has_conflicting_order(names: list[str], stored_names: list[str] | None) -> bool:
    indices = {normalize_name(name): index for index, name in enumerate(stored_names or ())}
    return any(
        indices.get(normalize_name(name), index) != index for index, name in enumerate(names)
    )


def read_problem_type(source: ModelSource) -> str | None:
    # A config without `architectures` may have a head; loading checks that.
    config = source.config
    classes = config.get("architectures") or ["ForSequenceClassification"]
    has_head = any(name.endswith("ForSequenceClassification") for name in classes)
    if not (has_head or config.get(TARGET_TOKENS_KEY)):
        return None
    if len(read_output_names(config)) == 1:
        return "regression"
    return config.get("problem_type") or SINGLE_LABEL


def _count_rows(model: Any) -> int:
    return len(model.get_input_embeddings().weight)
