"""The rows of [CLS] and [SEP], derived from the intact weights."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from embedding_repair.core.checkpoint.patch import Patch, Rows
from embedding_repair.core.collapse import COLLAPSE_NOTE, causes_collapse
from embedding_repair.core.examples import Batch, Example
from embedding_repair.core.model_context import ModelContext
from embedding_repair.core.runtime.frozen_model import FrozenModel
from embedding_repair.core.state import StepResult
from embedding_repair.core.training.config import TrainableRows, TrainingConfig
from embedding_repair.core.training.loop import train_rows
from embedding_repair.core.training.statistics import compute_scale_to_bert
from embedding_repair.steps.special_tokens.config import SpecialTokenConfig

# Position 0 mirrors the first token where its norm is this many times the median position's.
MIRROR_NORM_RATIO = 2.5
MEASURED_TEXT_COUNT = 16


def restore_boundary_tokens(
    model: ModelContext,
    texts: Sequence[Example],
    patch: Patch,
    broken_ids: set[int],
    config: SpecialTokenConfig,
) -> StepResult:
    first_id, last_id = model.vocabulary.sequences.boundary_ids
    first_patch, notes, result = Patch(), [], StepResult()
    with model.load_frozen_model().patched(patch, texts) as frozen:
        if first_id in broken_ids and (row := _find_mirrored_position(frozen)) is not None:
            first_patch = Patch(
                {frozen.table_name: Rows(torch.tensor([first_id]), row[None].cpu())}
            )
        elif first_id in broken_ids:
            notes.append("position 0 does not mirror the first token in this model")
        if last_id in broken_ids:
            with frozen.patched(first_patch):
                result = _restore_last_token(model, frozen, texts, config)
    note = " and ".join(filter(None, [*notes, result.note]))
    return StepResult(first_patch.merge(result.patch), note, result.losses, frozen.precision)


def _find_mirrored_position(frozen: FrozenModel) -> Tensor | None:
    """A token that always stood first got the same gradients as position 0, and grew like it."""
    for name, module in frozen.model.named_modules():
        # Positions with a padding row are offset, and show no such similarity.
        is_positions = name.endswith("position_embeddings") and isinstance(module, nn.Embedding)
        if is_positions and module.padding_idx is None:
            norms = module.weight.norm(dim=1)
            has_same_size = module.embedding_dim == frozen.embedding.matrix.shape[1]
            if has_same_size and norms[0] > MIRROR_NORM_RATIO * norms.median():
                row: Tensor = module.weight[0].detach().clone()
                return row
    return None


def _restore_last_token(
    model: ModelContext, frozen: FrozenModel, texts: Sequence[Example], config: SpecialTokenConfig
) -> StepResult:
    """Train it to be the attention sink again, unless the first token is."""
    if not config.steps:
        return StepResult.skip("structure_prior.steps is 0")
    if len(frozen.blocks) < 2:
        return StepResult.skip("the model has no middle layers in which to find an attention sink")
    (first_id, last_id), matrix = model.vocabulary.sequences.boundary_ids, frozen.embedding.matrix
    measured = frozen.create_batch(
        texts, range(0, len(texts), len(texts) // MEASURED_TEXT_COUNT + 1)
    )
    lr = config.lr * compute_scale_to_bert(matrix, model.damage.input_table.intact_ids)
    training = TrainingConfig.from_section("Last token", config, lr=lr)
    rows = TrainableRows(frozen.table_name, torch.tensor([last_id]))

    def compute_attention(batch: Batch, token_id: int) -> Tensor:
        """Return the upper layers' attention to the token, by [layer, text, query]."""
        maps = torch.stack(frozen.compute_attention_maps(batch)[len(frozen.blocks) // 3 :])
        return (maps * (batch.ids == token_id)[:, None, None]).sum(4).mean(2)

    def measure_attention(token_id: int, patch: Patch) -> Tensor:
        with frozen.patched(patch):
            return compute_attention(measured, token_id)[:, measured.attention_mask].mean(1)

    def compute_sink_loss(batch: Batch) -> Tensor:
        losses = -compute_attention(batch, last_id).clamp_min(1e-9).log().mean(0)
        return ((losses * batch.attention_mask).sum(1) / batch.attention_mask.sum(1)).sum()

    def compute_invariance_loss(batch: Batch) -> Tensor:
        """A last token that is no sink has nothing to add, so the outputs should ignore it."""
        assert model.task.consistency_loss is not None
        masked = replace(batch, attention_mask=batch.attention_mask & (batch.ids != last_id))
        with torch.no_grad():
            expected = frozen.compute_outputs(masked)
        return model.task.consistency_loss(frozen.compute_outputs(batch), expected, masked)

    if measure_attention(first_id, Patch()).mean() >= config.min_sink_attention:
        if not model.task.consistency_loss:
            return StepResult.skip("the first token is this model's attention sink, not the last")
        training = replace(training, batch_size=2 * config.batch_size)
        result = train_rows(frozen, [rows], texts, compute_invariance_loss, training)
        return StepResult(result.patch, losses=result.losses)

    # A sink carries no content, so zeros are a better start than an estimate from spelling.
    zeros, attempts = Patch({rows.table: Rows(rows.ids, torch.zeros(1, matrix.shape[1]))}), []
    for seed in range(config.seed, config.seed + config.max_attempts):
        with frozen.patched(zeros):
            result = train_rows(
                frozen, [rows], texts, compute_sink_loss, replace(training, seed=seed)
            )
        attempts.append((measure_attention(last_id, result.patch), result))
        # Many runs find a false sink, which takes nearly all of one layer's attention.
        if attempts[-1][0].max() < config.max_sink_attention:
            break
    attention, result = min(attempts, key=lambda attempt: float(attempt[0].max()))
    if causes_collapse(frozen, model.vocabulary, texts, result.patch):
        return StepResult.skip(COLLAPSE_NOTE)
    if attention.mean() < config.min_sink_attention:
        return StepResult.skip("the last token did not become an attention sink")
    return StepResult(result.patch, losses=result.losses)
