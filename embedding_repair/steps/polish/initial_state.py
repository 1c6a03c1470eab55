"""What the training labels say about the earlier states."""

import torch

from embedding_repair.core.baselines import clamp_row_norms, zero_non_finite_rows
from embedding_repair.core.checkpoint.patch import Patch, Rows
from embedding_repair.core.examples import Targets
from embedding_repair.core.metrics import Scorer
from embedding_repair.core.model_context import ModelContext
from embedding_repair.core.split import Split
from embedding_repair.core.state import RepairState, StepResult
from embedding_repair.core.step import UNREPAIRED
from embedding_repair.core.task.base import Task
from embedding_repair.steps.polish.config import PolishConfig

# A zero row would still count as broken. A constant in every value is the least change to it, since
# layer normalization subtracts that again.
CONSTANT_OFFSET = 1e-4


def check_label_order(task: Task, data: Split, state: RepairState, config: PolishConfig) -> None:
    """Raise if the model's predictions show that the labels are in another order."""
    if not config.check_labels or data.is_self_supervised:
        return
    if predictions := _decode_training_outputs(task, data, state):
        task.loss.check_targets([item.target for item in data.training], [*predictions.values()])


def select_initial_state(
    model: ModelContext, data: Split, state: RepairState, config: PolishConfig
) -> StepResult:
    """Return the rows that restore an earlier state, if it is clearly better than the last."""
    task, predictions = model.task, _decode_training_outputs(model.task, data, state)
    if not (predictions and config.best_start):
        return StepResult()
    scorer = Scorer(task, [example.target for example in data.training])
    best, last = scorer.select_best(predictions), [*predictions][-1]
    if best == last:
        return StepResult()
    name = "no repair" if best == UNREPAIRED else f"the rows of {best}"
    scores = [task.metric.format_score(scorer.score(predictions[key])) for key in (best, last)]
    note = (
        f"it started from {name}, as the {task.metric.title} of its training texts was "
        f"{scores[0]} there and {scores[1]} after {last}"
    )
    return StepResult(_restore_rows(model, state, best), note, restored_state=best)


def _decode_training_outputs(task: Task, data: Split, state: RepairState) -> dict[str, Targets]:
    indices = [index for index, example in enumerate(data.labeled) if example.target is not None]
    outputs = state.outputs if task.has_trained_head else {}
    return {name: task.decoder.decode_predictions(rows[indices]) for name, rows in outputs.items()}


def _restore_rows(model: ModelContext, state: RepairState, last_step: str) -> Patch:
    earlier = state.truncate(last_step)
    later = RepairState({k: v for k, v in state.results.items() if k not in earlier.results}).patch
    base, tables = zero_non_finite_rows(model).merge(earlier.patch), {}
    for table, damage in model.damaged_tables:
        if changed := later.tables.get(table.name):
            rows = Rows(damage.ids, table.read()[damage.ids].float())
            rows = rows.merge(base.tables.get(table.name, rows))
            values = rows.values[torch.searchsorted(rows.ids, changed.ids)]
            offset = CONSTANT_OFFSET * damage.typical_norm if last_step == UNREPAIRED else 0
            tables[table.name] = Rows(changed.ids, values + offset)
    return clamp_row_norms(model, Patch(tables))
