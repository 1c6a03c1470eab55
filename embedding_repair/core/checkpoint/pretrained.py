"""Loading a model with `from_pretrained`, with the key and bias fixes that the export applies."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from embedding_repair.core.checkpoint.architecture import build_meta_model
from embedding_repair.core.checkpoint.biases import extend_bias, find_short_biases
from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.checkpoint.weights import read_state_dict
from embedding_repair.core.utils.errors import RepairError, UnsupportedModelError, get_first_line


def load_pretrained_model(
    source: ModelSource,
    directory: Path,
    auto_class_name: str,
    dtype: torch.dtype,
    config_overrides: Mapping[str, Any],
) -> tuple[Any, list[str]]:
    """Implement `ModelSource.load_model` for the files in `directory`."""
    import transformers

    config, auto_class = source.load_config(), getattr(transformers, auto_class_name)
    if type(config) not in auto_class._model_mapping:
        raise UnsupportedModelError(f"transformers has no {auto_class_name} for {source.name}.")
    source.check_memory(dtype)
    try:
        model, report = _bind_weights(source, directory, auto_class)(
            dtype=dtype,
            # Faster than the fused kernel on short texts, and it exposes the attention maps.
            attn_implementation="eager",
            trust_remote_code=False,
            # By default, transformers may fetch compiled layers from the Hub.
            use_kernels=False,
            weights_only=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **config_overrides,
        )
    except ImportError as error:
        raise RepairError(f"Cannot load {source.name}: {get_first_line(error)}") from error
    return model, [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]


def _bind_weights(source: ModelSource, directory: Path, auto_class: Any) -> Callable[..., Any]:
    tensors = source.list_tensors()
    short_biases = find_short_biases(source, tensors)
    if not short_biases and all(tensor.key == tensor.name for tensor in tensors):
        return partial(auto_class.from_pretrained, directory)
    state_dict, tables = read_state_dict(tensors), source.find_embeddings(with_missing_rows=False)
    longest_copies = {copy: table.copies[0] for table in tables for copy in table.copies}
    for bias, length in short_biases.items():
        state_dict[bias.name] = extend_bias(longest_copies.get(bias, bias), length)
    # An auto class takes no state dict.
    model_class = type(build_meta_model(source, auto_class))
    return partial(model_class.from_pretrained, None, config=directory, state_dict=state_dict)
