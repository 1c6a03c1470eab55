"""Loading a transformers model for a task, with no random weight unless a new head is asked for."""

from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.checkpoint.tables import Table, is_bitwise_equal
from embedding_repair.core.runtime.matmul import apply_frozen_matmul
from embedding_repair.core.task.base import Task
from embedding_repair.core.utils.errors import UnsupportedModelError
from embedding_repair.core.utils.seeding import seed_generators


def load_task_model(
    source: ModelSource, tables: list[Table], task: Task, *, keep_16_bit: bool = False
) -> tuple[Any, dict[str, nn.Parameter]]:
    """Return the frozen model, and its parameter for each table. Missing rows are zeros.

    It computes in fp32. With `keep_16_bit`, linear layers that are stored in 16 bits stay so. In a
    large language model they always do, and so do the embedding matrices.
    """
    is_large_lm, dtype = bool(task.language_objective) and source.is_large, tables[0].dtype
    is_16_bit = (keep_16_bit or is_large_lm) and dtype.itemsize == 2 and not task.is_new
    with seed_generators(0):
        model, missing_keys = source.load_model(
            task.head.auto_class_name,
            dtype if is_16_bit else torch.float32,
            task.head.config_overrides,
        )
        if missing_keys := task.head.select_required_keys(model, missing_keys):
            raise UnsupportedModelError(
                f"{source.name} lacks {len(missing_keys)} of its weights, such as "
                f"{min(missing_keys)}, or has them in another shape than its config's. They would "
                "be random."
            )
        matrices = [table for table in tables if not table.is_bias]
        if is_16_bit:
            _upcast_except_linear(
                model, {table.copies[0].shape for table in matrices if is_large_lm}
            )
        if extended := next((table for table in matrices if table.missing_row_count), None):
            model.resize_token_embeddings(extended.row_count, mean_resizing=False)
        parameters = {}
        for table in tables:
            if (parameter := _tie_copies(model, table)) is not None:
                parameter.data[table.stored_row_count : table.row_count] = 0
                parameters[table.name] = parameter
        if task.is_new:
            task.head.initialize(model)
    return model.eval().requires_grad_(False), parameters


def _tie_copies(model: Any, table: Table) -> nn.Parameter | None:
    """Use one parameter for all of a table's copies, since loading unties those that hold NaN."""
    attribute, tied = "bias" if table.is_bias else "weight", None
    shape = table.row_count, *table.copies[0].shape[1:]
    for module in model.modules():
        parameter = getattr(module, attribute, None)
        if isinstance(parameter, nn.Parameter) and parameter.shape == shape:
            matches = (
                is_bitwise_equal(parameter.data[rows], values.to(parameter))
                for rows, values in table.iterate_chunks()
            )
            if parameter is tied or all(matches):
                tied = parameter if tied is None else tied
                setattr(module, attribute, tied)
    return tied


def _upcast_except_linear(model: Any, excluded_shapes: set[tuple[int, ...]]) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and module is not model.get_output_embeddings():
            module.forward = partial(_forward_upcast, module)  # type: ignore[method-assign]
            continue
        for tensor in chain(module.parameters(recurse=False), module.buffers(recurse=False)):
            if tensor.is_floating_point() and tensor.shape not in excluded_shapes:
                tensor.data = tensor.data.float()


def _forward_upcast(layer: nn.Linear, inputs: Tensor) -> Tensor:
    if layer.weight.dtype == torch.float32:  # It was upcast for training.
        bias = None if layer.bias is None else layer.bias.float()
        return F.linear(inputs.float(), layer.weight, bias)
    # The backward pass upcasts again, so that no fp32 copy is saved.
    outputs = apply_frozen_matmul(
        inputs.float(),
        lambda rows: F.linear(rows, layer.weight.float()),
        lambda gradient: gradient @ layer.weight.float(),
    )
    return outputs if layer.bias is None else outputs + layer.bias
