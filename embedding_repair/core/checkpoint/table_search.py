"""Finding the token-indexed weights among a model's stored tensors."""

import re
from dataclasses import replace
from typing import Any

from embedding_repair.core.checkpoint.architecture import build_meta_model, has_custom_code
from embedding_repair.core.checkpoint.biases import find_short_biases
from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.checkpoint.tables import Table, is_bitwise_equal
from embedding_repair.core.checkpoint.validation import validate_checkpoint
from embedding_repair.core.checkpoint.weights import StoredTensor
from embedding_repair.core.utils.errors import RepairError, UnsupportedModelError

INPUT_NAME = re.compile(
    r"(^|\.)(word_embeddings?|embed_tokens|tok_embeddings|token_embeddings?|wte|shared|embed_in"
    r"|tokens_embed|embeddings?|word_emb)\.weight$"
)
HEAD_NAME = re.compile(
    r"(^|\.)(lm_head|lm_loss|embed_out|vocab_projector|predictions|generator_lm_head|decoder"
    r"|output_projection|proj_out|proj)\.(weight|bias)$|^(head|output|lm_head)\.weight$"
)
SIZE_KEY = re.compile(r"((src|tgt|encoder|decoder|padded)_)?vocab_size")
# The config sections of submodels that read text.
TEXT_SECTIONS = ("encoder", "decoder", "text_config")


def check_tie_flag(source: ModelSource, tables: list[Table]) -> list[str]:
    """Return a warning if the config ties an LM head that differs from the input embeddings."""
    head = next((table for table in tables if table.is_output and not table.is_input), None)
    if head is None or has_custom_code(source):
        return []
    # A config may omit its default, and some config classes override the stored value.
    default = getattr(source.load_config(), "tie_word_embeddings", False)
    if not source.config.get("tie_word_embeddings", default):
        return []
    return [
        f"tie_word_embeddings is true, but {head.name} differs from {tables[0].name}. "
        "transformers loads both, and the export keeps both, but a resize or another runtime may "
        "tie them. If the head was trained, set it to false in config.json."
    ]


def resize_config(config: dict[str, Any], old_size: int, new_size: int) -> dict[str, Any]:
    """Return `config` with each vocabulary size of `old_size` replaced by `new_size`."""
    changes = {
        key: new_size for key in filter(SIZE_KEY.fullmatch, config) if config[key] == old_size
    }
    sections = {
        name: resize_config(config[name], old_size, new_size)
        for name in TEXT_SECTIONS
        if isinstance(config.get(name), dict)
    }
    return config | changes | sections


def find_stored_tables(source: ModelSource) -> list[Table]:
    """Return every table with its stored size, the input embeddings first."""
    tensors = [tensor for tensor in source.list_tensors() if len(tensor.shape) in (1, 2)]
    matrices, tables = [tensor for tensor in tensors if len(tensor.shape) == 2], list[Table]()
    short_biases: dict[StoredTensor, int] = {}

    def add_table(first: StoredTensor, *, is_input: bool = False, is_output: bool = False) -> None:
        if any(first in table.copies for table in tables):
            return
        if not (values := first.read()).is_floating_point():
            raise RepairError(f"{first.name} in {source.name} is quantized.")
        others = [tensor for tensor in tensors if tensor.shape == first.shape and tensor != first]
        others += [bias for bias in short_biases if bias.shape < first.shape[:1] == first.shape]
        copies = [copy for copy in others if is_bitwise_equal(copy.read(), values[: copy.shape[0]])]
        missing_row_count = short_biases.get(first, len(values)) - len(values)
        tables.append(Table((first, *copies), is_input, is_output, missing_row_count))

    sizes = _get_vocabulary_sizes(source.config)
    inputs = [m for m in matrices if INPUT_NAME.search(m.name) and m.shape[0] in sizes]
    inputs.sort(key=lambda m: ("decoder" in m.name, "encoder" not in m.name, -m.shape[0]))
    for tensor in inputs or [_find_input_by_architecture(source, matrices)]:
        add_table(tensor, is_input=True)
    if not source.is_language_model:
        return tables

    # The decoder's table comes last, and is the output table too unless another one is stored.
    row_count = tables[-1].row_count
    tensors = [tensor for tensor in tensors if _is_head(tensor.name)]
    biases = [tensor for tensor in tensors if len(tensor.shape) == 1]
    if any(bias.shape[0] < row_count for bias in biases):
        lengths = find_short_biases(source, source.list_tensors())
        short_biases = {bias: row_count for bias in biases if bias in lengths}
    tensors = [other for other in tensors if other.shape[0] == row_count or other in short_biases]
    head = next((tensor for tensor in tensors if len(tensor.shape) == 2), tables[-1].copies[0])
    tables[:] = [replace(table, is_output=head in table.copies) for table in tables]
    add_table(head, is_output=True)
    for bias in sorted((b for b in biases if b in tensors), key=lambda bias: -bias.shape[0]):
        add_table(bias)
    return tables


def _is_head(name: str) -> bool:
    # A numbered layer's weight may match the vocabulary size by coincidence.
    return bool(HEAD_NAME.search(name)) and not re.search(r"\.\d+\.", name)


def _get_vocabulary_sizes(config: dict[str, Any]) -> set[int]:
    sections = [
        part for part in (config, *map(config.get, TEXT_SECTIONS)) if isinstance(part, dict)
    ]
    return {section[key] for section in sections for key in filter(SIZE_KEY.fullmatch, section)}


def _find_input_by_architecture(source: ModelSource, matrices: list[StoredTensor]) -> StoredTensor:
    """Build the meta model, which is seconds slower than matching names but always correct."""
    message = f"{source.name} has no token-embedding table."
    try:
        model = build_meta_model(source)
        weight = model.get_input_embeddings().weight
    except (NotImplementedError, AttributeError) as error:
        raise RepairError(message) from error
    except UnsupportedModelError:
        validate_checkpoint(source, requires_head=False)
        raise
    parameters = model.named_parameters(remove_duplicate=False)
    suffixes = tuple(f".{name}" for name, parameter in parameters if parameter is weight)
    stored = next((tensor for tensor in matrices if f".{tensor.name}".endswith(suffixes)), None)
    if stored and stored.shape[0] != len(weight):
        raise RepairError(
            f"{stored.name} in {source.name} has {stored.shape[0]:,} rows, but the vocab_size in "
            f"config.json requires {len(weight):,}, so the model cannot load. Correct vocab_size."
        )
    if stored is None:
        # This names the cause if the table is empty, flattened or absent.
        validate_checkpoint(source, requires_head=False)
        raise RepairError(message)
    return stored
