"""Estimating broken rows from the tokens around them."""

from dataclasses import replace

import torch
from torch import Tensor

from embedding_repair.core.checkpoint.patch import Patch
from embedding_repair.core.checkpoint.sequences import split_evenly
from embedding_repair.core.collapse import COLLAPSE_NOTE, causes_collapse
from embedding_repair.core.examples import Example
from embedding_repair.core.model_context import ModelContext
from embedding_repair.core.split import Split
from embedding_repair.core.state import RepairState, RowOrigin, StepResult
from embedding_repair.core.training.statistics import (
    count_document_frequencies,
    find_examples_with_tokens,
)
from embedding_repair.steps.context.config import ContextConfig
from embedding_repair.steps.context.cooccurrence import estimate_rows_from_cooccurrence
from embedding_repair.steps.context.inversion import invert_contexts
from embedding_repair.steps.context.masked_modeling import train_masked_model
from embedding_repair.steps.context.residual_correction import Estimates, correct_estimates

# Below this, too few tokens are masked to fit a head on.
MIN_TOKEN_COUNT = 2000


def run(model: ModelContext, data: Split, state: RepairState, config: ContextConfig) -> StepResult:
    texts, vocabulary, damage, task = (
        data.texts,
        model.vocabulary,
        model.damage.input_table,
        model.task,
    )
    if not config.enabled or not config.epochs:
        return StepResult.skip("disabled")
    if not model.is_encoder or (mask_id := vocabulary.tokenizer.mask_token_id) is None:
        return StepResult.skip("the model is not an encoder with a mask token")
    if task.language_objective:
        return StepResult.skip("a masked language model trains with its own head instead")
    if sum(len(text.ids) for text in texts) < MIN_TOKEN_COUNT:
        return StepResult.skip(f"it needs texts of {MIN_TOKEN_COUNT:,} tokens or more in all")
    counts, mutable_ids = (
        count_document_frequencies(texts, damage.size),
        state.get_mutable_ids(damage),
    )
    # The first token matters to a classifier in ways that this loss does not see.
    counts[vocabulary.sequences.boundary_ids[:1]] = 0
    if not (counts[mutable_ids] >= config.min_count).any():
        return StepResult.skip(f"no estimated token occurs in {config.min_count} texts or more")

    with model.load_frozen_model().patched(state.patch, texts) as frozen:
        if not (
            depth := int(config.depth * task.context_policy.depth_fraction * len(frozen.blocks))
        ):
            return StepResult.skip("the model has too few layers")
        if config.method == "inversion":
            ids = mutable_ids[counts[mutable_ids] >= config.min_count]
            return invert_contexts(model, frozen, texts, depth, ids, config)

        counts[mask_id] = len(texts)
        ids, chunks = (
            mutable_ids[counts[mutable_ids] >= config.min_count],
            _split_texts(model, texts, config),
        )
        word_ids = state.get_mutable_ids(damage, RowOrigin.ESTIMATED)
        word_ids = word_ids[
            ~torch.isin(word_ids, torch.tensor([*vocabulary.special_ids, *vocabulary.added_ids]))
        ]
        patch, estimates = Patch(), None
        if task.context_policy.uses_cooccurrence:
            matrix = frozen.embedding.matrix.to("cpu", copy=True)
            rows = estimate_rows_from_cooccurrence(model, texts, matrix, word_ids, config)
            patch, estimates = Patch({damage.table: rows}), Estimates(matrix, rows)
        with frozen.patched(patch):
            selected = _select_texts(chunks, ids, config.head_texts)
            result = train_masked_model(model, frozen, selected, depth, ids, counts, config)
        if not result.patch:
            return result
        patch = patch.merge(result.patch)
        if causes_collapse(frozen, vocabulary, texts, patch):
            return StepResult.skip(COLLAPSE_NOTE)
        if estimates and task.consistency_loss:
            with frozen.patched(patch):
                patch = patch.merge(
                    correct_estimates(model, frozen, texts, chunks, word_ids, estimates, config)
                )
    return replace(result, patch=patch)


def _split_texts(model: ModelContext, texts: list[Example], config: ContextConfig) -> list[Example]:
    """Attention is cheaper in short sequences."""
    sequences, chunks = model.vocabulary.sequences, []
    for text in texts:
        bodies = split_evenly(sequences.strip_special_tokens(text.ids), config.text_length)
        chunks += (
            [Example(sequences.add_special_tokens(ids)) for ids in bodies] if bodies[1:] else [text]
        )
    return chunks


def _select_texts(texts: list[Example], token_ids: Tensor, min_count: int) -> list[Example]:
    """Return the texts that contain `token_ids`, and others up to the head's `min_count`."""
    indices = set(find_examples_with_tokens(token_ids, texts))
    others = [index for index in range(len(texts)) if index not in indices]
    count = min(max(min_count - len(indices), 0), len(others))
    indices.update(others[rank * len(others) // count] for rank in range(count))
    return [texts[index] for index in sorted(indices)]
