"""Calling a loaded model on batches of examples."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from embedding_repair.core.examples import MAX_TRAINING_LENGTH, Batch, Example
from embedding_repair.core.runtime import batching
from embedding_repair.core.runtime.embedding import TrainableTokenEmbedding
from embedding_repair.core.runtime.lm_head import LMHead
from embedding_repair.core.task.base import Task
from embedding_repair.core.utils.errors import UnsupportedModelError

# The most tokens, and the most padding tokens, in a micro-batch. A GPU would rather pad than wait.
CPU_LIMITS, GPU_LIMITS = (1024, 96), (8192, 8192)


class _StopForward(Exception):
    """Ends a forward pass at the requested layer."""


class ModelRunner:
    """`embedding` is the input embedding, among the `embeddings` of all tables by name."""

    def __init__(
        self, name: str, model: Any, matrices: dict[str, Tensor], task: Task, device: torch.device
    ) -> None:
        self.name, self.model, self.task, self.device = name, model, task, device
        self.pad_id: int | None = getattr(model.config, "pad_token_id", None)
        self.embeddings = {
            table: TrainableTokenEmbedding(model, matrix) for table, matrix in matrices.items()
        }
        self.table_name, self.embedding = next(iter(self.embeddings.items()))
        self.lm_head: LMHead | None = None
        if task.language_objective:
            self.lm_head = LMHead.install(model, list(self.embeddings.values()))
        self.max_tokens, self.max_padding = CPU_LIMITS if device.type == "cpu" else GPU_LIMITS
        self._attention_implementation = "eager"

    @property
    def blocks(self) -> Sequence[nn.Module]:
        """The transformer blocks from the bottom up; empty if the model has no such list."""
        depth = getattr(self.model.config, "num_hidden_layers", 0)
        lists = (module for module in self.model.modules() if isinstance(module, nn.ModuleList))
        return next((list(blocks) for blocks in lists if len(blocks) == depth), [])

    def create_batch(self, examples: Sequence[Example], indices: Iterable[int]) -> Batch:
        head, indices, pad_id = self.task.head, list(indices), self.pad_id
        prepared = [head.prepare_example(examples[index], self.model.config) for index in indices]
        if pad_id is None:
            # A decoder finds a text's end by the padding id, so any id that ends no text will do.
            pad_id = min(set(range(len(prepared) + 1)) - {example.ids[-1] for example in prepared})
        return batching.collate_examples(prepared, indices, pad_id, self.device)

    def split_micro_batches(
        self, examples: Sequence[Example], indices: Iterable[int] | None = None
    ) -> list[list[int]]:
        indices = range(len(examples)) if indices is None else indices
        return [*batching.split_micro_batches(examples, indices, self.max_tokens, self.max_padding)]

    def run(self, batch: Batch, **options: object) -> Any:
        """Return whatever the transformers model returns."""
        if self.pad_id is None:
            self.model.config.pad_token_id = batch.pad_id
        self._select_attention(batch.ids.shape[1])
        return self.model(**self.task.head.build_inputs(batch, self.model.config), **options)

    def compute_outputs(self, batch: Batch) -> Tensor:
        return self.task.head.extract_outputs(self.run(batch), batch)

    def compute_final_states(self, batch: Batch) -> Tensor:
        """Return the last hidden states of the encoder, or of the only stack."""
        model = self.model
        body = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
        hidden_states: Tensor = body(**batch.model_inputs)[0]
        return hidden_states

    def compute_hidden_states(self, batch: Batch, depth: int) -> Tensor:
        """Return the hidden states after `depth` blocks, without running those above."""
        captured: list[Tensor] = []

        def stop_forward(_block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            captured.append(args[0] if args else kwargs["hidden_states"])
            raise _StopForward

        hook = self.blocks[depth].register_forward_pre_hook(stop_forward, with_kwargs=True)
        with hook, suppress(_StopForward):
            self.run(batch)
        if not captured or captured[0].shape[:2] != batch.ids.shape:
            raise UnsupportedModelError("The model's layers do not keep one state per token.")
        return captured[0]

    def compute_attention_maps(self, batch: Batch) -> list[Tensor]:
        """Return maps by [text, head, query, key], without the top block, which is incomplete."""
        maps = list(getattr(self.run(batch, output_attentions=True), "attentions", None) or ())[:-1]
        shape = (batch.ids.shape[1],) * 2
        if not maps or any(layer is None or layer.shape[2:] != shape for layer in maps):
            raise UnsupportedModelError("The model has no full attention maps.")
        return maps

    def _select_attention(self, length: int) -> None:
        """Eager attention is faster on short sequences, but its memory is quadratic in length."""
        is_long = length > MAX_TRAINING_LENGTH and self.model._supports_sdpa
        if (implementation := "sdpa" if is_long else "eager") != self._attention_implementation:
            self.model.set_attn_implementation(implementation)
            self._attention_implementation = implementation
