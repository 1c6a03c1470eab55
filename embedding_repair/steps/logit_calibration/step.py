"""Calibrating a language model's estimated output rows, without any text from the user."""

from embedding_repair.core.config import CalibrationConfig
from embedding_repair.core.model_context import ModelContext
from embedding_repair.core.split import Split
from embedding_repair.core.state import RepairState, RowOrigin, StepResult
from embedding_repair.estimators.logit_calibration import calibrate_on_random_texts


def run(
    model: ModelContext, data: Split, state: RepairState, config: CalibrationConfig
) -> StepResult:
    if not config.enabled:
        return StepResult.skip("disabled")
    damage = next((damage for table, damage in model.damaged_tables if table.is_output), None)
    # A shift would undo a row's training.
    if damage is None or not len(ids := state.get_mutable_ids(damage, RowOrigin.DONOR)):
        return StepResult.skip("no output row needs calibration")
    patch = calibrate_on_random_texts(model, state.patch, damage, ids)
    return StepResult(patch, precision=model.load_frozen_model().precision)
