"""The polish without cross-validation: a validation split takes the place of the folds."""

from embedding_repair import pipeline
from embedding_repair.core.split import split_groups
from embedding_repair.core.state import RepairState, StepResult
from embedding_repair.core.utils.log import logger
from embedding_repair.pipeline.inputs import RepairInputs
from embedding_repair.steps import POLISH
from embedding_repair.validation.selection import (
    HeldOutOutputs,
    has_enough_texts,
    validate_on_texts,
)

VALIDATION_FRACTION = 0.1


def polish_with_holdout(
    inputs: RepairInputs, state: RepairState
) -> tuple[StepResult, HeldOutOutputs | None]:
    """Return the polish, and outputs for the texts that were held out from it, if any were."""
    data, config = inputs.data, inputs.config
    can_validate = (
        has_enough_texts(data) and inputs.model.damage.broken and not config.finetune.is_enabled
    )
    if not (can_validate and config.polish.epochs):
        return pipeline.run_step(POLISH, inputs, state), None

    targets, groups = zip(
        *((example.target, example.group) for example in data.labeled), strict=True
    )
    # Plain texts are scored on a sample, which is only a part of what the polish trains on.
    corpus_ratio = 1 + len(data.plain) / len(targets) if data.is_self_supervised else 1
    _, indices = split_groups(
        groups, min(VALIDATION_FRACTION * corpus_ratio, 0.5), config.polish.seed
    )
    logger.info(f"Holding out {len(indices):,} texts to validate the polish.")
    result = pipeline.run_step(
        POLISH, inputs.with_labels(inputs.task, targets, groups, indices), state
    )
    if result.outputs is None:
        return result, None
    held_out = HeldOutOutputs(indices, result.outputs)
    if not (data.is_self_supervised or validate_on_texts(inputs, state, held_out).rolled_back_to):
        # Labels are too few to leave any unused.
        result = pipeline.run_step(POLISH, inputs, state)
    return result, held_out
