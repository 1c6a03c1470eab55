"""Distilling each added word from the same model's reading of its original subwords."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from embedding_repair.core.baselines import remove_rows
from embedding_repair.core.checkpoint.patch import Patch
from embedding_repair.core.examples import Batch
from embedding_repair.core.model_context import ModelContext
from embedding_repair.core.random_texts import sample_random_texts
from embedding_repair.core.split import Split
from embedding_repair.core.state import RepairState, RowOrigin, StepResult
from embedding_repair.core.training.config import TrainableRows, TrainingConfig
from embedding_repair.core.training.loop import train_rows
from embedding_repair.core.training.statistics import compute_value_std
from embedding_repair.estimators.logit_calibration import LMHeadInputs, calibrate_on_random_texts
from embedding_repair.steps.distillation.config import DistillationConfig
from embedding_repair.steps.distillation.examples import build_examples
from embedding_repair.steps.distillation.hidden_state_loss import HiddenStateLoss
from embedding_repair.steps.distillation.logit_loss import LogitKLLoss

CALIBRATION_TEXT_COUNT, CALIBRATION_TEXT_LENGTH, STATE_SAMPLE_SIZE = 16, 18, 96


def run(
    model: ModelContext, data: Split, state: RepairState, config: DistillationConfig
) -> StepResult:
    if not config.enabled:
        return StepResult.skip("disabled")
    table, damage, task = model.tables[0], model.damage.input_table, model.task
    if not (words := model.find_added_words(damage.select_rows(state.get_mutable_ids(damage)))):
        return StepResult.skip("no added word is broken")
    texts = sample_random_texts(model, CALIBRATION_TEXT_COUNT, CALIBRATION_TEXT_LENGTH, config.seed)
    with model.load_frozen_model().patched(state.patch, texts, trainable=()) as frozen:
        if not (examples := build_examples(model, frozen, data.texts, words, config)):
            return StepResult.skip("the added words are too long for runtime.max_length")
        words = {example.word_id: words[example.word_id] for example in examples}
        ids, std = torch.tensor([*words]), compute_value_std(table.read(), damage.intact_ids)
        rows, output_patch = TrainableRows(table.name, ids, std), Patch()

        loss: Callable[[Batch], Tensor] = HiddenStateLoss(frozen, examples, config)
        if task.generator:
            _, output_damage = model.output_table
            sample = examples[:: len(examples) // STATE_SAMPLE_SIZE + 1]
            teachers = [task.apply_objective(example.teacher) for example in sample]
            inputs = LMHeadInputs.collect(frozen, output_damage, teachers)
            loss = logit_loss = LogitKLLoss(frozen, examples, words, inputs, config)
            output_rows = logit_loss.initialize_output_rows(is_tied=table.is_output)
            # A word's output row may be intact or finalized, although its input row is not.
            fixed_ids = ids[~torch.isin(ids, state.get_mutable_ids(output_damage))]
            output_patch = Patch({output_damage.table: output_rows})
            output_patch = remove_rows(output_patch, {output_damage.table: fixed_ids})
            if table.is_output:
                rows = replace(
                    rows, basis=inputs.compute_whitening(model.calibration, is_tied=True)
                )
        training = TrainingConfig.from_section("Subword distillation", config, normalize=True)
        with frozen.patched(output_patch):
            result = train_rows(frozen, [rows], [item.student for item in examples], loss, training)

    patch, precision = output_patch.merge(result.patch), frozen.precision
    if table.is_output and not task.generator:
        # The rows also produce logits, which the hidden-state loss ignores.
        patch = patch.merge(calibrate_on_random_texts(model, state.patch.merge(patch), damage, ids))
    return StepResult(patch, "", result.losses, precision, RowOrigin.DISTILLED)
