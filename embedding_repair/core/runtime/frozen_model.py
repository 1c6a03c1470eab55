"""The frozen model: loaded once, patched by each step, and run in the fastest safe precision."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

from embedding_repair.core.checkpoint.patch import Patch
from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.checkpoint.tables import Table
from embedding_repair.core.config import RuntimeConfig
from embedding_repair.core.examples import Batch, Example
from embedding_repair.core.runtime import hardware
from embedding_repair.core.runtime.calibration_batch import CalibrationBatch, is_padding_invariant
from embedding_repair.core.runtime.cuda_graphs import CudaGraphCache
from embedding_repair.core.runtime.dropout import replace_dropout
from embedding_repair.core.runtime.frozen_linear import (
    FrozenLinear,
    convert_conv1d,
    freeze_linear_layers,
)
from embedding_repair.core.runtime.loading import load_task_model
from embedding_repair.core.runtime.overrides import autocast_trainable_layers
from embedding_repair.core.runtime.patching import patch_parameters
from embedding_repair.core.runtime.runner import ModelRunner
from embedding_repair.core.task.base import Task
from embedding_repair.core.utils.errors import UnsupportedModelError
from embedding_repair.core.utils.memory import keep_freed_memory

# The cosine to fp32's gradients that a low precision must reach. Perplexity shows small errors that
# a choice among classes does not.
MIN_GRADIENT_COSINE, MIN_LM_GRADIENT_COSINE = 0.5, 0.95
# Attention in bf16 may multiply the error of the int8 layers by this much.
MAX_ERROR_RATIO = 2.5


class FrozenModel(ModelRunner):
    """Only `patched` writes its weights."""

    @torch.inference_mode(False)
    def __init__(
        self, source: ModelSource, tables: list[Table], task: Task, config: RuntimeConfig
    ) -> None:
        # Logits take hundreds of megabytes in every pass, which a large model cannot spare.
        keep_freed_memory(of_any_size=bool(task.language_objective) and not source.is_large)
        device, self.precision = hardware.choose_device(config), hardware.choose_precision(config)
        keep_16_bit = device.type != "cpu" or config.precision in ("bf16", "fp16")
        model, self._parameters = load_task_model(source, tables, task, keep_16_bit=keep_16_bit)
        if tables[0].name not in self._parameters:
            raise UnsupportedModelError(f"{source.name} does not read {tables[0].name} as stored.")
        replace_dropout(model.to(device))
        convert_conv1d(model)
        for module in model.modules():
            # Some configs ask for tuples, and the layers obey that among themselves too.
            if getattr(getattr(module, "config", None), "return_dict", True) is not True:
                module.config.return_dict = True
            if getattr(getattr(module, "config", None), "use_cache", False):
                module.config.use_cache = False
        matrices = {name: value.data for name, value in self._parameters.items() if value.dim() > 1}
        super().__init__(source.name, model, matrices, task, device)
        self.config, self._source, self._tables = config, source, tables
        self.cuda_graphs: CudaGraphCache | None = None
        self._padding_limit, self._allows_bf16_attention = self.max_padding, False
        self._original_layers: dict[str, nn.Linear] = {}

    @contextmanager
    def patched(
        self,
        patch: Patch,
        examples: Sequence[Example] = (),
        *,
        trainable: Collection[str] | None = None,
        requires_fp32: bool = False,
    ) -> Iterator[Self]:
        """Apply `patch` on top of the current weights, and restore them on exit.

        Args:
            patch: The rows and weights to write.
            examples: To calibrate the frozen layers on. Without any, the last calibration stays,
                which suits a patch of rows alone.
            trainable: Set before any training, to the names of the parameters to unfreeze.
            requires_fp32: The outputs' values matter and not only their order, so that
                `runtime.precision=auto` means fp32.
        """
        with ExitStack() as stack:
            with torch.inference_mode(False):
                if examples:
                    self._restore_layers()
                if patch.head:
                    stack.callback(setattr, self, "task", self.task)
                    self.task = self.task.from_json(patch.head | {"is_new": True})
                stack.enter_context(
                    patch_parameters(
                        self.model, self._parameters, self._tables, patch, trainable or ()
                    )
                )
                if examples:
                    self._calibrate(examples, trainable, requires_fp32)
            if trainable and hardware.should_train_in_bf16(self.config, self.precision):
                stack.enter_context(autocast_trainable_layers(self.blocks))
            yield self

    def forward(self, batch: Batch) -> Tensor:
        """`compute_outputs`, replayed as a CUDA graph where the trainable rows stay the same."""
        return self._replay("outputs", self.compute_outputs, batch)

    def compute_hidden_states(self, batch: Batch, depth: int) -> Tensor:
        forward = partial(super().compute_hidden_states, depth=depth)
        return self._replay(depth, forward, batch)[:, : batch.ids.shape[1]]

    def autocast(self) -> AbstractContextManager[None]:
        """Compute attention in bf16, where its error does not show beside that of int8."""
        return hardware.allow_bf16_matmul() if self._allows_bf16_attention else nullcontext()

    @contextmanager
    def force_fp32(self) -> Iterator[None]:
        layers = [layer for layer in self.model.modules() if isinstance(layer, FrozenLinear)]
        allowed, self._allows_bf16_attention = self._allows_bf16_attention, False
        for layer in layers:
            layer.uses_fp32 = True
        try:
            yield
        finally:
            self._allows_bf16_attention = allowed
            for layer in layers:
                layer.uses_fp32 = False

    def _calibrate(
        self, examples: Sequence[Example], trainable: Collection[str] | None, requires_fp32: bool
    ) -> None:
        if self.lm_head:
            self.lm_head.calibrate("fp32")
        # Texts share a micro-batch only as far as that leaves their outputs unchanged.
        self.max_padding = self._padding_limit if is_padding_invariant(self, examples[0]) else 0
        sample = CalibrationBatch.sample(self, examples)
        precision = hardware.choose_precision(self.config, prefer_floats=bool(self.lm_head))
        is_automatic = self.config.precision == "auto"
        if is_automatic and (requires_fp32 or precision == "fp32"):
            self._freeze_layers("fp32", sample)
        elif is_automatic and (self.lm_head or trainable is not None):
            self._freeze_with_gradient_check(precision, sample)
        else:
            self._freeze_layers(precision, sample)
        can_replay = self.device.type == "cuda" and self.max_padding and not trainable
        if can_replay and self.pad_id is not None:
            max_length = max(len(example.ids) for example in examples)
            self.cuda_graphs = CudaGraphCache(self.embedding, self.pad_id, max_length)

    def _freeze_layers(
        self, precision: str, sample: CalibrationBatch, lm_head_precision: str | None = None
    ) -> None:
        if precision == "fp32" and self.device.type == "cpu":
            # Weights that were loaded in 16 bits are upcast now.
            self._source.check_memory(torch.float32)
        self.precision = precision
        if self.lm_head:
            self.lm_head.calibrate(lm_head_precision or precision)
        self._original_layers = freeze_linear_layers(
            self.model, precision, sample.batch, sample.compute_outputs
        )
        if precision == "int8" and hardware.has_native_bf16() and not self.lm_head:
            self._allows_bf16_attention = self._tolerates_bf16_attention(sample)

    def _freeze_with_gradient_check(self, precision: str, sample: CalibrationBatch) -> None:
        """Rounding ruins the gradients of some models, such as those with huge attention scores."""
        expected = sample.compute_gradient()
        self._freeze_layers(precision, sample)
        with self.autocast():
            cosine = torch.cosine_similarity(sample.compute_gradient(), expected).median()
        if not cosine > (MIN_LM_GRADIENT_COSINE if self.lm_head else MIN_GRADIENT_COSINE):
            self._restore_layers()
            # The LM head rounds safely in any model.
            self._freeze_layers("fp32", sample, lm_head_precision=precision)

    @torch.no_grad()
    def _tolerates_bf16_attention(self, sample: CalibrationBatch) -> bool:
        with self.force_fp32():
            expected = sample.compute_outputs()
        with hardware.allow_bf16_matmul():
            rounded = sample.compute_outputs()
        bf16_error, int8_error = (
            (outputs - expected).nan_to_num(0, 0, 0).norm()
            for outputs in (rounded, sample.compute_outputs())
        )
        return bool(bf16_error < MAX_ERROR_RATIO * int8_error)

    def _restore_layers(self) -> None:
        for name, layer in self._original_layers.items():
            self.model.set_submodule(name, layer)
        self._original_layers, self.cuda_graphs, self._allows_bf16_attention = {}, None, False

    def _replay(self, name: Hashable, forward: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
        if self.cuda_graphs is None or not batch.has_only_ids:
            return forward(batch)
        return self.cuda_graphs.run((name, self.model.training), forward, batch)
