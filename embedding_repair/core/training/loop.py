"""The one loop that trains rows, whatever the loss."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from embedding_repair.core.checkpoint.patch import Patch, Rows
from embedding_repair.core.examples import Batch, Example
from embedding_repair.core.runtime.batching import sample_epoch_batches
from embedding_repair.core.runtime.frozen_model import FrozenModel
from embedding_repair.core.training.config import ParameterGroup, TrainableRows, TrainingConfig
from embedding_repair.core.training.regularizers import (
    EarlyStopping,
    normalize_gradients,
    perturb_weights,
)
from embedding_repair.core.training.resuming import restore_optimizer_state, save_optimizer_state
from embedding_repair.core.training.statistics import find_examples_with_tokens
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.core.utils.log import track_progress
from embedding_repair.core.utils.seeding import seed_generators

# Keeps small gradients from underflowing in fp16 and in the int8 quantizer.
LOSS_SCALE = 1024.0


@dataclass(frozen=True)
class TrainingResult:
    """`losses` has one entry for each step. A run with `later_steps` has an `optimizer_state`."""

    patch: Patch
    losses: list[float]
    optimizer_state: dict[str, Tensor] = field(default_factory=dict)


class _RowParameters:
    def __init__(self, model: FrozenModel, rows: TrainableRows) -> None:
        self.embedding, ids = model.embeddings[rows.table], rows.ids.to(model.device)
        self.lr_scales = torch.as_tensor(rows.lr_scales).to(model.device).view(-1, 1)
        self.basis = None if rows.basis is None else rows.basis.to(model.device)
        self.index_map = self.embedding.build_index_map(ids)
        self.initial = self.embedding.matrix[ids].float()
        self.delta = torch.zeros_like(self.initial, requires_grad=True)

    def compute_rows(self) -> Tensor:
        delta = self.delta if self.basis is None else self.delta @ self.basis
        return torch.addcmul(self.initial, self.lr_scales, delta)


@contextmanager
def _substitute_rows(parameters: Sequence[_RowParameters]) -> Iterator[None]:
    with ExitStack() as stack:
        for rows in parameters:
            stack.enter_context(rows.embedding.substitute_rows(rows.index_map, rows.compute_rows()))
        yield


def train_rows(
    model: FrozenModel,
    trainable_rows: Sequence[TrainableRows],
    examples: Sequence[Example],
    compute_loss: Callable[[Batch], Tensor],
    config: TrainingConfig,
    extra_groups: Sequence[ParameterGroup] = (),
    early_stopping: EarlyStopping | None = None,
    optimizer_state: dict[str, Tensor] | None = None,
) -> TrainingResult:
    """Train the rows with AdamW, whose weight decay pulls each towards its initial value.

    `compute_loss` sums over a batch's examples. `optimizer_state` is that of the earlier steps.
    """
    parameters = [_RowParameters(model, rows) for rows in trainable_rows]
    row_group = ParameterGroup([rows.delta for rows in parameters], config.lr, config.weight_decay)
    groups = [row_group, *extra_groups]
    tensors = [tensor for group in groups for tensor in group.params]
    optimizer = torch.optim.AdamW(
        [dict(vars(group)) for group in groups], eps=1e-8 * LOSS_SCALE, fused=True
    )
    if optimizer_state:
        restore_optimizer_state(optimizer, tensors, optimizer_state)
    batches = _schedule_batches(trainable_rows, examples, config)
    total_steps = config.earlier_steps + len(batches) + config.later_steps
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: config.compute_lr_factor(config.earlier_steps + step, total_steps)
    )
    # Its only job is to skip a step whose fp16 gradient overflowed.
    scaler = torch.amp.GradScaler(model.device.type, 1.0, enabled=model.precision == "fp16")

    def accumulate_gradients(indices: list[int]) -> Tensor:
        total = torch.zeros((), device=model.device)
        for micro_batch in model.split_micro_batches(examples, indices):
            with _substitute_rows(parameters):
                loss = compute_loss(model.create_batch(examples, micro_batch))
            scaler.scale(loss * (LOSS_SCALE / config.batch_size)).backward()
            total += loss.detach()
        return total / len(indices)

    steps_per_epoch, losses = -(-len(examples) // config.batch_size), []
    with seed_generators(config.seed, model.device), model.autocast():
        model.model.train(config.dropout)
        for step, indices in enumerate(track_progress(batches, config.title), 1):
            losses.append(accumulate_gradients(indices))
            if config.awp and config.earlier_steps + step > config.awp_start * total_steps:
                weights = [*(rows.initial for rows in parameters), *tensors[len(parameters) :]]
                with perturb_weights(
                    tensors, [item.detach().norm() for item in weights], config.awp
                ):
                    accumulate_gradients(indices)
            if config.normalize:
                normalize_gradients(tensors, LOSS_SCALE)
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            optimizer.zero_grad()
            if early_stopping and (step % steps_per_epoch == 0 or step == len(batches)):
                model.model.eval()
                with _substitute_rows(parameters):
                    if early_stopping.should_stop(tensors):
                        break
                model.model.train(config.dropout)
    model.model.eval()
    if model.cuda_graphs:
        model.cuda_graphs.clear()
    if early_stopping:
        early_stopping.restore_best(tensors)

    values, curve = [rows.compute_rows().detach().cpu() for rows in parameters], torch.stack(losses)
    if not all(tensor.isfinite().all() for tensor in (*values, curve, *tensors)):
        raise RepairError(f"{config.title} diverged. Lower its lr, or set runtime.precision=fp32.")
    pairs = zip(trainable_rows, values, strict=True)
    patch = Patch({rows.table: Rows(rows.ids, value) for rows, value in pairs if len(rows.ids)})
    state = save_optimizer_state(optimizer, tensors) if config.later_steps else {}
    return TrainingResult(patch, curve.tolist(), state)


def _schedule_batches(
    trainable_rows: Sequence[TrainableRows], examples: Sequence[Example], config: TrainingConfig
) -> list[list[int]]:
    generator, step_count = (
        torch.Generator().manual_seed(config.seed),
        config.count_steps(len(examples)),
    )
    batches: list[list[int]] = []
    while len(batches) < step_count:
        batches += sample_epoch_batches(examples, config.batch_size, generator)
    if config.skips_unaffected:
        token_ids = torch.cat([rows.ids for rows in trainable_rows])
        affected = set(find_examples_with_tokens(token_ids, examples))
        # One example always stays, so that every step has a loss and a gradient.
        batches = [
            [index for index in batch if index in affected] or batch[:1] for batch in batches
        ]
    return batches[:step_count]
