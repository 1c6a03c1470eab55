"""Training broken rows, and any unfrozen weights, on the task's own loss."""

from dataclasses import replace

from embedding_repair.core.checkpoint.patch import Patch
from embedding_repair.core.examples import Example
from embedding_repair.core.model_context import ModelContext
from embedding_repair.core.runtime.inference import predict_low_precision
from embedding_repair.core.split import Split
from embedding_repair.core.state import RepairState, RowOrigin, StepResult
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.steps.polish.config import PolishSections
from embedding_repair.steps.polish.initial_state import check_label_order, select_initial_state
from embedding_repair.steps.polish.language import train_copying, train_language_model
from embedding_repair.steps.polish.shared import find_snapshot, resume_training
from embedding_repair.steps.polish.supervised import split_examples, train_supervised


def run(model: ModelContext, data: Split, state: RepairState, config: PolishSections) -> StepResult:
    task, finetune = model.task, config.finetune
    if not data.training:
        return StepResult.skip(f"there are no {'texts' if task.objective else 'labelled texts'}")
    check_label_order(task, data, state, config.polish)
    if not config.polish.epochs:
        return StepResult.skip("polish.epochs is 0")
    if task.proxy_objective and not (task.language_objective or finetune.is_enabled):
        return StepResult.skip("plain text would train the rows for another task")
    if finetune.is_enabled and not (task.language_objective or model.is_encoder):
        raise RepairError(f"finetune needs an encoder like BERT, and {model.source.name} is not.")

    rollback = select_initial_state(model, data, state, config.polish)
    start = state.patch.merge(rollback.patch)
    if task.language_objective:
        train = train_copying if task.proxy_objective else train_language_model
        result = train(model, data, state, start, config)
    elif (snapshot := find_snapshot(data)) and not rollback.patch:
        # A snapshot began from the last state, so it is of no use after a rollback.
        result = resume_training(model, data, state, snapshot, config)
    else:
        result = _train_with_pseudo_labels(model, data, state, start, config)
    if not result.patch:
        # Nothing was trained, so validation alone selects among the earlier states.
        return result
    return replace(
        result,
        patch=rollback.patch.merge(result.patch),
        note="; ".join(filter(None, [rollback.note, result.note])),
        origin=RowOrigin.TRAINED,
        restored_state=rollback.restored_state,
    )


def _train_with_pseudo_labels(
    model: ModelContext, data: Split, state: RepairState, start: Patch, config: PolishSections
) -> StepResult:
    task, polish, training, validation = model.task, config.polish, data.training, list[Example]()
    if data.is_self_supervised:
        training = [*map(task.apply_objective, training + data.plain)]
    if polish.patience:
        training, validation = split_examples(training, polish.validation_share, polish.seed)
    result = train_supervised(model, state, start, training, validation, config)
    unlabeled = data.test if task.structured_encoder else data.unlabeled
    if not (polish.pseudo_labels and unlabeled and result.patch) or data.is_self_supervised:
        return result
    with model.load_frozen_model().patched(start.merge(result.patch), unlabeled) as frozen:
        outputs = predict_low_precision(frozen, unlabeled, "Pseudo-labels")
    predictions, confidences = (
        task.decoder.decode_predictions(outputs),
        task.decoder.compute_confidence(outputs),
    )
    pseudo_labeled = [
        example._replace(target=prediction)
        for example, prediction, confidence in zip(unlabeled, predictions, confidences, strict=True)
        if confidence > polish.pseudo_confidence
    ]
    return train_supervised(model, state, start, training + pseudo_labeled, validation, config)
