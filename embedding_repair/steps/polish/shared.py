"""Sharing the first steps of the polish among the folds.

The folds are split into two halves, and a run is started on each. A fold resumes from the half that
it is not in, and has then trained on each of its training texts once.
"""

from collections.abc import Sequence
from dataclasses import replace

from embedding_repair.core.examples import Example
from embedding_repair.core.model_context import ModelContext
from embedding_repair.core.runtime.frozen_model import FrozenModel
from embedding_repair.core.split import Split
from embedding_repair.core.state import RepairState, StepResult
from embedding_repair.core.training.config import TrainableRows
from embedding_repair.core.training.loop import TrainingResult, train_rows
from embedding_repair.core.training.resuming import TrainingSnapshot
from embedding_repair.steps.polish.config import PolishSections
from embedding_repair.steps.polish.initial_state import check_label_order
from embedding_repair.steps.polish.supervised import (
    bind_loss,
    build_training_config,
    select_trainable_rows,
)

# Every fold needs another in its half, to finish its training on.
MIN_FOLD_COUNT = 4
# With fewer examples there is no time to save, and a half's class weights would be noise.
MIN_EXAMPLE_COUNT = 200


def train_snapshots(
    model: ModelContext,
    data: Split,
    state: RepairState,
    folds: Sequence[int],
    config: PolishSections,
) -> list[TrainingSnapshot]:
    """Return each half's snapshot, if there is anything to share. `data` has every label."""
    polish, fold_count = config.polish, len(set(folds))
    # Only a single epoch can be split without changing what it trains.
    is_one_epoch = 0 < polish.epochs <= 1 and not (polish.patience or polish.pseudo_labels)
    has_data = fold_count >= MIN_FOLD_COUNT and len(data.labeled) >= MIN_EXAMPLE_COUNT
    trains_rows_on_labels = not (model.task.objective or config.finetune.is_enabled)
    if not (polish.share_steps and is_one_epoch and has_data and trains_rows_on_labels):
        return []
    # Every run must train the same rows. Counting tokens needs no label.
    if not len((rows := select_trainable_rows(model, state, data.labeled, polish)).ids):
        return []
    check_label_order(model.task, data, state, polish)
    snapshots, training_count = [], len(folds) - len(folds) // fold_count
    with model.load_frozen_model().patched(state.patch, data.labeled, trainable=()) as frozen:
        for is_lower in (False, True):
            indices = [i for i, fold in enumerate(folds) if (fold < fold_count // 2) == is_lower]
            half, later_count = (
                [data.labeled[i] for i in indices],
                max(training_count - len(indices), 1),
            )
            result = _train_part(model, frozen, rows, half, half, config, later_count=later_count)
            snapshots.append(TrainingSnapshot(indices, result.losses, result.optimizer_state))
    return snapshots


def find_snapshot(data: Split) -> TrainingSnapshot | None:
    """Return the snapshot that has trained on no held-out label."""
    held_out = set(data.held_out_indices)
    return next((item for item in data.snapshots if held_out.isdisjoint(item.indices)), None)


def resume_training(
    model: ModelContext,
    data: Split,
    state: RepairState,
    snapshot: TrainingSnapshot,
    config: PolishSections,
) -> StepResult:
    excluded = {*snapshot.indices, *data.held_out_indices}
    remaining = [example for index, example in enumerate(data.labeled) if index not in excluded]
    rows = select_trainable_rows(model, state, data.labeled, config.polish)
    with model.load_frozen_model().patched(state.patch, data.labeled, trainable=()) as frozen:
        result = _train_part(model, frozen, rows, remaining, data.training, config, snapshot)
    return StepResult(result.patch, "", snapshot.losses + result.losses, frozen.precision)


def _train_part(
    model: ModelContext,
    frozen: FrozenModel,
    rows: TrainableRows,
    examples: list[Example],
    visible: list[Example],
    config: PolishSections,
    snapshot: TrainingSnapshot | None = None,
    later_count: int = 0,
) -> TrainingResult:
    """`visible` are all the examples whose labels this run may see, for the class weights."""
    loss, training = bind_loss(model, visible, config), build_training_config(model, frozen, config)
    earlier_steps = len(snapshot.losses) if snapshot else 0
    return train_rows(
        frozen,
        [rows],
        examples,
        lambda batch: loss.compute(frozen.forward(batch), batch.examples),
        replace(
            training, earlier_steps=earlier_steps, later_steps=training.count_steps(later_count)
        ),
        optimizer_state=snapshot.optimizer_state if snapshot else None,
    )
