"""Output biases that have fewer entries than the vocabulary, as some resizes leave them."""

import torch.nn.functional as F
from torch import Tensor

from embedding_repair.core.checkpoint.architecture import (
    LoadingReport,
    has_custom_code,
    simulate_loading,
)
from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.checkpoint.weights import StoredTensor
from embedding_repair.core.utils.errors import UnsupportedModelError


def find_short_biases(source: ModelSource, tensors: list[StoredTensor]) -> dict[StoredTensor, int]:
    """Return the length that the config of `source` requires of each short output bias."""
    if has_custom_code(source):
        return {}
    try:
        report = simulate_loading(source, {tensor.name: tensor.shape for tensor in tensors})
    except UnsupportedModelError:
        return {}
    lengths = {report.stored_names[key]: size for key, size in select_short_biases(report).items()}
    return {tensor: lengths[tensor.name] for tensor in tensors if tensor.name in lengths}


def select_short_biases(report: LoadingReport) -> dict[str, int]:
    """Return the expected length of each mismatched key that is a short output bias."""
    vocabulary_size = getattr(report.model.config.get_text_config(decoder=True), "vocab_size", None)
    return {
        key: expected[-1]
        for key, (actual, expected) in report.mismatched.items()
        if key.endswith("bias")
        and key in report.stored_names
        and expected in ((vocabulary_size,), (1, vocabulary_size))
        and len(actual) == len(expected)
        and actual[:-1] == expected[:-1]
        and 0 < actual[-1] < expected[-1]
    }


def extend_bias(bias: StoredTensor, length: int) -> Tensor:
    return F.pad(bias.read(), (0, length - bias.shape[-1]))
