"""Whether transformers can load a checkpoint, and the likely cause if it cannot."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch

from embedding_repair.core.checkpoint.architecture import (
    LoadingReport,
    has_custom_code,
    simulate_loading,
)
from embedding_repair.core.checkpoint.biases import select_short_biases
from embedding_repair.core.checkpoint.contents import FSDP_ADVICE
from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.checkpoint.weights import StoredTensor
from embedding_repair.core.utils.errors import RepairError, UnsupportedModelError

UNQUANTIZED_DTYPES = (
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    # Of buffers, such as position ids and masks.
    *(torch.int64, torch.bool),
)
FSDP_CAUSE = f"It looks like a flat FSDP shard. {FSDP_ADVICE}"
ZERO3_CAUSE = (
    "DeepSpeed ZeRO-3 saves empty tensors unless the weights are gathered. Rebuild them with the "
    "training checkpoint's zero_to_fp32.py, or save with "
    "stage3_gather_16bit_weights_on_model_save=true."
)


def validate_checkpoint(source: ModelSource, *, requires_head: bool = True) -> list[str]:
    """Raise unless every parameter would load once the export has fixed what is unambiguous.

    Return a warning for each such fix, and for each fault that does not prevent a repair.
    """
    tensors = source.list_tensors()
    if flat := [tensor.name for tensor in tensors if "flat_param" in tensor.name]:
        raise RepairError(f"{source.name} stores {format_names(flat)}. {FSDP_CAUSE}")
    warnings = []
    if wrapped := [tensor for tensor in tensors if tensor.key != tensor.name]:
        warnings.append(
            f"A wrapper's prefix is on {len(wrapped):,} keys, such as {wrapped[0].key}, so "
            "transformers cannot load them. The repair removes it."
        )
    try:
        report = simulate_loading(source, {tensor.name: tensor.shape for tensor in tensors})
    except UnsupportedModelError as error:
        _reject_empty_weights(source, tensors)
        return [*warnings, f"The keys and shapes were not checked. {error}"]

    is_custom = has_custom_code(source)
    short_biases = {} if is_custom else select_short_biases(report)
    warnings += [
        f"{report.stored_names[key]} missed a resize: it has {report.mismatched[key][0][-1]:,} "
        f"entries for {length:,} tokens. The repair extends it."
        for key, length in sorted(short_biases.items())
    ]
    optional, head_warnings = _find_optional_keys(source, report, requires_head=requires_head)
    missing = report.missing | _find_missing_untied_head(source, report)
    report = _exclude_keys(replace(report, missing=missing), optional | short_biases.keys())
    if (report.missing or report.mismatched) and _is_quantized(source, tensors):
        report = _exclude_quantized_layers(report, tensors)
    if not (report.missing or report.mismatched):
        return warnings + head_warnings
    message = f"does not load as {type(report.model).__name__}. {_describe_faults(report)}"
    if is_custom:
        _reject_empty_weights(source, tensors)
        return [*warnings, f"Its custom code was not checked. Without that, the model {message}"]
    raise RepairError(f"{source.name} {message} {_find_cause(source, report)}")


def _reject_empty_weights(source: ModelSource, tensors: list[StoredTensor]) -> None:
    if empty := [
        tensor.name for tensor in tensors if tensor.shape == (0,) and tensor.name.endswith("weight")
    ]:
        raise RepairError(f"{source.name} has empty tensors: {format_names(empty)}. {ZERO3_CAUSE}")


def _find_optional_keys(
    source: ModelSource, report: LoadingReport, *, requires_head: bool
) -> tuple[set[str], list[str]]:
    """Return the keys that the model's use does not need, and a warning if its head is absent."""
    model, is_embedder = report.model, source.read_optional_json("modules.json") is not None
    has_decoder = getattr(model.config, "is_encoder_decoder", False)
    body = model.get_encoder() if is_embedder and has_decoder else model.base_model
    prefix = next(
        (f"{name}." for name, module in model.named_modules() if name and module is body), ""
    )
    keys = set(model.state_dict())
    head = {key for key in keys if not key.startswith(prefix)}
    untied_head = head - model.all_tied_weights_keys.keys() - dict(model.named_buffers()).keys()
    # Only a head reads the pooler.
    optional = head | {key for key in keys if "pooler" in key}
    is_pretraining = source.head_class.endswith("ForPreTraining")
    if is_embedder or is_pretraining or not (requires_head and head):
        return optional, []
    if untied_head and untied_head <= report.missing and not model.can_generate():
        return optional, [
            f"config.json names {source.head_class}, but its head is not stored "
            f"({format_names(untied_head)}), so only the base model is usable."
        ]
    return set(), []


def _find_missing_untied_head(source: ModelSource, report: LoadingReport) -> set[str]:
    """Some config classes ignore tie_word_embeddings=false, and tie a missing head silently."""
    model = report.model
    if source.config.get("tie_word_embeddings") is not False or model.config.sub_configs:
        return set()
    return _get_output_keys(model) - report.stored_names.keys()


def _exclude_keys(report: LoadingReport, keys: set[str]) -> LoadingReport:
    mismatched = {key: shapes for key, shapes in report.mismatched.items() if key not in keys}
    return replace(report, missing=report.missing - keys, mismatched=mismatched)


def _is_quantized(source: ModelSource, tensors: list[StoredTensor]) -> bool:
    dtypes = (tensor.read().dtype for tensor in tensors if len(tensor.shape) == 2)
    has_config = bool(source.config.get("quantization_config"))
    return has_config or any(dtype not in UNQUANTIZED_DTYPES for dtype in dtypes)


def _exclude_quantized_layers(report: LoadingReport, tensors: list[StoredTensor]) -> LoadingReport:
    """A backend decides their keys and shapes, so only a wholly absent LM head is a fault."""
    modules = {tensor.name.split(".")[-2] for tensor in tensors if "." in tensor.name}
    absent = {key for key in _get_output_keys(report.model) if key.split(".")[-2] not in modules}
    return replace(report, missing=report.missing & absent, mismatched={})


def _get_output_keys(model: Any) -> set[str]:
    if not hasattr(layer := model.get_output_embeddings(), "weight"):
        return set()
    return {f"{name}.weight" for name, module in model.named_modules() if module is layer}


def _describe_faults(report: LoadingReport) -> str:
    shapes = [
        f"{key} is {list(actual)} instead of {list(expected)}"
        for key, (actual, expected) in report.mismatched.items()
    ]
    groups = {"Missing": report.missing, "Wrong shape": shapes}
    return " ".join(f"{title}: {format_names(names)}." for title, names in groups.items() if names)


def _find_cause(source: ModelSource, report: LoadingReport) -> str:
    shapes, model = report.mismatched.values(), report.model
    if any(len(actual) == 1 < len(expected) and actual[0] for actual, expected in shapes):
        return FSDP_CAUSE
    if any(0 in actual for actual, _ in shapes):
        return ZERO3_CAUSE
    size = getattr(model.config.get_text_config(), "vocab_size", None)
    if shapes and all(expected[:1] == (size,) != actual[:1] for actual, expected in shapes):
        return (
            f"The vocab_size in config.json, {size:,}, disagrees with these weights. Correct it, "
            "or resize the model with resize_token_embeddings and save it again."
        )
    if shapes:
        return "config.json probably describes another model, or another number of labels."
    is_tied = source.config.get("tie_word_embeddings", model.all_tied_weights_keys)
    if not is_tied and report.missing & _get_output_keys(model):
        return (
            "tie_word_embeddings is false in config.json, so the LM head must be stored. If the "
            "model was trained with tied embeddings, set it to true. Otherwise the head was lost "
            "in saving: restore it from the training checkpoint."
        )
    return (
        "transformers would initialize these at random. The save was probably incomplete, or "
        "config.json describes another model."
    )


def format_names(names: Collection[str], limit: int = 4) -> str:
    more_count = len(names) - limit
    suffix = f" and {more_count:,} more" if more_count > 0 else ""
    return ", ".join(sorted(names)[:limit]) + suffix
