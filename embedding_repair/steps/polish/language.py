"""Training a language model's broken rows on plain text."""

import torch
from torch import Tensor

from embedding_repair.core.checkpoint.patch import Patch
from embedding_repair.core.examples import IGNORE_INDEX, Example
from embedding_repair.core.model_context import ModelContext
from embedding_repair.core.runtime.frozen_model import FrozenModel
from embedding_repair.core.split import Split
from embedding_repair.core.state import RepairState, StepResult
from embedding_repair.core.task.loss import compute_token_losses
from embedding_repair.core.training.config import TrainableRows, TrainingConfig
from embedding_repair.core.training.loop import train_rows
from embedding_repair.core.training.sampled_softmax import build_sampled_loss
from embedding_repair.core.training.statistics import (
    compute_damping,
    compute_value_std,
    count_tokens,
)
from embedding_repair.estimators.logit_calibration import LMHeadInputs, calibrate_logits
from embedding_repair.steps.polish.config import LanguageConfig, PolishSections

TITLE, MEASURED_TEXT_COUNT = "Language modeling", 128


def train_language_model(
    model: ModelContext, data: Split, state: RepairState, start: Patch, sections: PolishSections
) -> StepResult:
    """Calibrate the output rows to the tokens' counts, then train the rows of every table."""
    config, seed, frozen = sections.language, sections.polish.seed, model.load_frozen_model()
    tables = [
        (table, damage, state.get_mutable_ids(damage))
        for table, damage in model.damaged_tables
        if not table.is_bias
    ]
    if not any(len(ids) for *_, ids in tables):
        return StepResult.skip("no row is still an estimate")
    texts, size = data.training + data.plain, max(table.row_count for table in model.tables)
    examples = [model.task.apply_objective(text, seed + 1) for text in texts]
    counts = count_tokens([text.ids for text in texts], size)
    label_counts = count_tokens([example.labels or [] for example in examples], size)

    patch, all_rows, output_ids = Patch(), [], torch.empty(0, dtype=torch.long)
    for table, damage, mutable_ids in tables:
        ids, basis = mutable_ids[counts[mutable_ids] > 0], None
        if table.is_output and len(mutable_ids):
            with frozen.patched(start, examples):
                inputs, output_ids = LMHeadInputs.collect(frozen, damage, examples), ids
                basis = inputs.compute_whitening(model.calibration, is_tied=table.is_input)
                patch = calibrate_logits(model, inputs, mutable_ids, label_counts)
        std = compute_value_std(table.read(), damage.intact_ids)
        lr_scales = std * compute_damping(counts[ids], config.full_step_count)
        all_rows.append(TrainableRows(table.name, ids, lr_scales, basis))
    if not config.epochs:
        return StepResult(patch, "language.epochs is 0")
    if not any(len(rows.ids) for rows in all_rows):
        return StepResult(patch, "no broken token occurs in the texts")

    probabilities = _compute_sampling_probabilities(label_counts, output_ids, config)
    training = TrainingConfig.from_section(TITLE, config, seed=seed)
    with frozen.patched(start.merge(patch), examples):
        loss = build_sampled_loss(
            frozen, probabilities, float(label_counts.sum()) / len(examples), seed
        )
        result = train_rows(frozen, all_rows, examples, loss, training)
    return StepResult(patch.merge(result.patch), "", result.losses, frozen.precision)


def train_copying(
    model: ModelContext, data: Split, state: RepairState, start: Patch, sections: PolishSections
) -> StepResult:
    """Train the few frequent tokens that an encoder-decoder cannot even copy, as outputs only.

    Training rows as inputs teaches the model to copy, at the cost of the tasks that it was tuned
    for. Even this does slight harm, which only a very bad row outweighs.
    """
    config, seed, (table, damage) = sections.language, sections.polish.seed, model.output_table
    if not config.epochs:
        return StepResult.skip("language.epochs is 0")
    if not len(ids := state.get_mutable_ids(damage)):
        return StepResult.skip("no row is still an estimate")
    length = config.copying_text_length
    texts = [text.ids[:-1][:length] + text.ids[-1:] for text in data.training + data.plain]
    examples = [model.task.apply_objective(Example(text)) for text in texts]
    training = TrainingConfig.from_section(
        TITLE,
        config,
        seed=seed,
        warmup=0.0,
        max_steps=config.copying_max_steps,
        lr=config.lr * config.copying_lr_scale,
    )
    with model.load_frozen_model().patched(start, examples) as frozen:
        losses = _attribute_loss(frozen, examples[:MEASURED_TEXT_COUNT], damage.size)
        if not len(ids := ids[losses[ids] > config.copying_min_loss]):
            return StepResult.skip(
                "the model can copy the frequent tokens, which is all it could learn"
            )
        rows = TrainableRows(table.name, ids, compute_value_std(table.read(), damage.intact_ids))
        probabilities = _compute_sampling_probabilities(
            count_tokens(texts, damage.size), ids, config
        )
        loss = build_sampled_loss(frozen, probabilities, length, seed)
        assert frozen.lm_head is not None
        with frozen.lm_head.register_forward_pre_hook(lambda _, args: (args[0].detach(),)):
            result = train_rows(frozen, [rows], examples, loss, training)
    return StepResult(result.patch, "", result.losses, frozen.precision)


def _compute_sampling_probabilities(
    counts: Tensor, required_ids: Tensor, config: LanguageConfig
) -> Tensor:
    probabilities = (counts + config.softmax_smoothing) / config.softmax_count
    return probabilities.clamp_max(1).index_fill(0, required_ids, 1)


@torch.no_grad()
def _attribute_loss(frozen: FrozenModel, examples: list[Example], vocabulary_size: int) -> Tensor:
    """Return each token's contribution to the mean loss."""
    totals, label_count = torch.zeros(vocabulary_size), 0
    for indices in frozen.split_micro_batches(examples):
        batch = frozen.create_batch(examples, indices)
        assert batch.labels is not None
        has_label = batch.labels != IGNORE_INDEX
        losses = compute_token_losses(frozen.run(batch).logits, batch.labels)
        totals.index_add_(0, batch.labels[has_label].cpu(), losses[has_label].cpu())
        label_count += int(has_label.sum())
    return totals / label_count
