"""One training run on labeled examples."""

import torch
from torch import Tensor

from embedding_repair.core.checkpoint.patch import Patch
from embedding_repair.core.config import FinetuneConfig
from embedding_repair.core.examples import Batch, Example
from embedding_repair.core.model_context import ModelContext
from embedding_repair.core.runtime.activation_cache import ActivationCache
from embedding_repair.core.runtime.frozen_model import FrozenModel
from embedding_repair.core.runtime.inference import predict_low_precision
from embedding_repair.core.split import split_groups
from embedding_repair.core.state import RepairState, RowOrigin, StepResult
from embedding_repair.core.task.loss import BoundLoss, LossConfig
from embedding_repair.core.training.config import ParameterGroup, TrainableRows, TrainingConfig
from embedding_repair.core.training.loop import train_rows
from embedding_repair.core.training.regularizers import EarlyStopping
from embedding_repair.core.training.statistics import (
    compute_damping,
    compute_scale_to_bert,
    count_document_frequencies,
)
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.steps.polish.config import PolishConfig, PolishSections

NamedParameters = dict[str, Tensor]


def train_supervised(
    model: ModelContext,
    state: RepairState,
    start: Patch,
    training: list[Example],
    validation: list[Example],
    config: PolishSections,
) -> StepResult:
    polish, finetune, task, calibration = (
        config.polish,
        config.finetune,
        model.task,
        list[Example](),
    )
    if task.is_new and task.calibrator:
        training, calibration = split_examples(training, task.calibrator.fraction, polish.seed)
    training, validation = (
        [*filter(task.loss.has_training_target, part)] for part in (training, validation)
    )
    if not training:
        raise RepairError("None of the labelled texts has a target that this head can train on.")
    rows = select_trainable_rows(model, state, training, polish)
    if not len(rows.ids) and not finetune.is_enabled:
        return StepResult.skip("no estimated token occurs in enough of the labelled texts")

    frozen, examples = model.load_frozen_model(), training + validation
    layers = _list_unfrozen_layers(frozen, finetune.layers) if finetune.is_enabled else []
    parameters = {name: value for layer in layers for name, value in layer.items()}
    loss = bind_loss(model, training, config)
    # One block is not worth caching, and some models mix its states with the embeddings again.
    depth = len(frozen.blocks) - max(finetune.layers, 1)
    forward = ActivationCache(frozen, depth) if depth > 1 and not len(rows.ids) else frozen.forward

    def compute_loss(batch: Batch) -> Tensor:
        return loss.compute(forward(batch), batch.examples)

    def compute_validation_loss() -> float:
        parts = frozen.split_micro_batches(examples, range(len(training), len(examples)))
        return sum(float(compute_loss(frozen.create_batch(examples, part))) for part in parts)

    with frozen.patched(start, examples, trainable=parameters):
        training_config = build_training_config(model, frozen, config)
        groups = _build_parameter_groups(layers, finetune, polish.weight_decay)
        stopping = (
            EarlyStopping(compute_validation_loss, polish.patience) if polish.patience else None
        )
        result = train_rows(
            frozen, [rows], training, compute_loss, training_config, groups, stopping
        )
        loss.finalize(frozen.model)
        if calibration and task.calibrator:
            with frozen.patched(result.patch):
                outputs = predict_low_precision(frozen, calibration, "Calibrating outputs")
            task = task.calibrator.fit(outputs, [example.target for example in calibration])
        weights = {name: value.detach().to("cpu", copy=True) for name, value in parameters.items()}

    actual, expected = len(result.losses), training_config.count_steps(len(training))
    note = f"it stopped early, after {actual} of {expected} steps" if actual < expected else ""
    patch = Patch(result.patch.tables, weights, task.to_json() if task.is_new else None)
    return StepResult(patch, note, result.losses, frozen.precision)


def bind_loss(model: ModelContext, examples: list[Example], config: PolishSections) -> BoundLoss:
    polish, targets = config.polish, [example.target for example in examples]
    weights = polish.class_weights == "balanced", polish.min_weight, polish.max_weight
    return model.task.loss.bind(targets, LossConfig(*weights, config.finetune.recalibrate))


def build_training_config(
    model: ModelContext, frozen: FrozenModel, config: PolishSections
) -> TrainingConfig:
    polish, intact_ids = config.polish, model.damage.input_table.intact_ids
    scale = compute_scale_to_bert(frozen.embedding.matrix, intact_ids) if polish.scale_lr else 1
    return TrainingConfig.from_section(
        "Polish",
        polish,
        lr=polish.lr * scale,
        weight_decay=polish.weight_decay / scale,
        normalize=polish.normalise,
        skips_unaffected=not config.finetune.is_enabled,
    )


def split_examples(
    examples: list[Example], fraction: float, seed: int
) -> tuple[list[Example], list[Example]]:
    """Hold out `fraction` of the groups. An example without a group is one by itself."""
    groups = [item.group if item.group >= 0 else -1 - index for index, item in enumerate(examples)]
    training, validation = split_groups(groups, fraction, seed)
    return [examples[index] for index in training], [examples[index] for index in validation]


def select_trainable_rows(
    model: ModelContext, state: RepairState, examples: list[Example], config: PolishConfig
) -> TrainableRows:
    """Return the rows that occur in enough of `examples`, and those that a new head adds."""
    damage = model.damage.input_table
    # An added word that matches its subwords may still have a better use.
    ids = state.get_mutable_ids(damage, RowOrigin.DISTILLED)
    counts = count_document_frequencies(examples, damage.size)
    is_trainable = torch.isin(ids, ids.new_tensor(model.vocabulary.sequences.boundary_ids))
    if config.rows == "frequent":
        is_trainable |= counts[ids] >= config.min_count
    ids, added_ids = ids[is_trainable], ids.new_tensor([*model.task.head.added_tokens])
    lr_scales = [compute_damping(counts[ids], config.full_step_count), torch.ones(len(added_ids))]
    return TrainableRows(damage.table, torch.cat([ids, added_ids]), torch.cat(lr_scales))


def _list_unfrozen_layers(frozen: FrozenModel, block_count: int) -> list[NamedParameters]:
    """Return the head's parameters, and then each block's from the top down."""
    if block_count and not frozen.blocks:
        raise RepairError("finetune.layers needs a model with a plain stack of layers.")
    names = {parameter: name for name, parameter in frozen.model.named_parameters()}
    base = {
        value for name, value in frozen.model.base_model.named_parameters() if "pooler" not in name
    }
    layers = [[parameter for parameter in names if parameter not in base]]
    layers += [list(block.parameters()) for block in frozen.blocks[::-1][:block_count]]
    return [{names[parameter]: parameter for parameter in layer} for layer in layers]


def _build_parameter_groups(
    layers: list[NamedParameters], config: FinetuneConfig, weight_decay: float
) -> list[ParameterGroup]:
    """Lower blocks get a lower learning rate, and only matrices get weight decay."""
    groups = []
    for depth, layer in enumerate(layers):
        lr = config.lr * config.layer_decay ** (depth - 1) if depth else config.head_lr
        groups.append(ParameterGroup([p for p in layer.values() if p.dim() > 1], lr, weight_decay))
        groups.append(ParameterGroup([p for p in layer.values() if p.dim() <= 1], lr))
    return groups
