"""Running the steps of a repair. The API, the DVC stages and the benchmarks all call this."""

import gc
from collections.abc import Iterable
from dataclasses import replace

from embedding_repair.core.baselines import clamp_row_norms, zero_non_finite_rows
from embedding_repair.core.state import RepairState, StepResult
from embedding_repair.core.step import UNREPAIRED
from embedding_repair.core.utils.errors import UnsupportedModelError
from embedding_repair.core.utils.log import logger
from embedding_repair.pipeline.inputs import RepairInputs
from embedding_repair.pipeline.scoring import compute_outputs, compute_step_outputs
from embedding_repair.steps import STEPS


def create_initial_state(inputs: RepairInputs) -> RepairState:
    """Return the state before the first step, with the unrepaired model's outputs."""
    outputs = None
    if not inputs.config.finetune.new_head:
        patch = zero_non_finite_rows(inputs.model)
        outputs = compute_outputs(inputs.without_labels(), patch, UNREPAIRED)
    return RepairState({UNREPAIRED: StepResult(outputs=outputs)})


def run_step(
    name: str, inputs: RepairInputs, state: RepairState, *, logs_skip: bool = False
) -> StepResult:
    """Run a step after those in `state`, and score its result while the model is loaded.

    Without `logs_skip`, a skip is logged only if the model is unsupported, or if the step ignores
    an input that the user supplied for it.
    """
    step, config = STEPS[name], inputs.config.get_step_config(name)
    if step.uses_labels:
        logs_skip |= bool(inputs.data.labeled)
        result = step.load().run(inputs.model, inputs.data, state, config)
    elif not inputs.model.damage.broken:
        result = StepResult.skip("nothing is broken")
    else:
        logs_skip |= name == "donor" and inputs.model.donor is not None
        inputs = inputs.without_labels()
        try:
            result = step.load().run(inputs.model, inputs.data, state, config)
        except UnsupportedModelError as error:
            result, logs_skip = (
                StepResult.skip(f"unsupported model: {str(error).rstrip('.')}"),
                True,
            )
    if result.patch and inputs.model.source.is_large:
        # A first import inside a step leaves reference cycles, which hold the step's matrices.
        gc.collect()
    result = replace(result, patch=clamp_row_norms(inputs.model, result.patch))
    state.update(name, result)  # Raises if the step changed a finalized row.
    if result.patch or logs_skip:
        logger.info(result.summarize(name))
    if result.patch or step.uses_labels:
        return replace(result, outputs=compute_step_outputs(inputs, state, name, result))
    return result


def run_steps(
    inputs: RepairInputs, state: RepairState, names: Iterable[str] = STEPS
) -> RepairState:
    for name in names:
        state = state.update(name, run_step(name, inputs, state))
    return state
