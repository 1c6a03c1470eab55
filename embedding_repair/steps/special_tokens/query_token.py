"""The token that every prediction depends on: the mask token, or the decoder start token."""

from collections.abc import Sequence

import torch

from embedding_repair.core.checkpoint.patch import Patch, Rows
from embedding_repair.core.examples import Example
from embedding_repair.core.model_context import DamagedTable, ModelContext
from embedding_repair.core.state import StepResult
from embedding_repair.core.training.config import TrainableRows, TrainingConfig
from embedding_repair.core.training.loop import train_rows
from embedding_repair.core.training.sampled_softmax import build_sampled_loss
from embedding_repair.core.training.statistics import compute_value_std
from embedding_repair.steps.special_tokens.config import SpecialTokenConfig


def restore_query_token(
    model: ModelContext,
    texts: Sequence[Example],
    patch: Patch,
    input_table: DamagedTable,
    token_id: int,
    config: SpecialTokenConfig,
) -> StepResult:
    """Train its row alone on the model's own objective."""
    (table, damage), (_, output_damage) = input_table, model.output_table
    ids, examples = torch.tensor([token_id]), [*map(model.task.apply_objective, texts)]
    # A mask hides a word, so zeros are a better start than an estimate from spelling.
    start = {table.name: Rows(ids, torch.zeros(1, table.hidden_size))} if model.is_encoder else {}
    # The other estimated rows are not calibrated yet, so they join the softmax only as labels.
    probabilities, intact_ids = torch.zeros(output_damage.size), output_damage.intact_ids
    probabilities[intact_ids] = min(config.query_negatives / len(intact_ids), 1)
    probabilities[ids] = float(table.is_output)
    training = TrainingConfig.from_section(
        "Mask or start token",
        config,
        batch_size=2 * config.batch_size,
        lr=config.lr * config.query_lr_scale,
    )
    rows = TrainableRows(table.name, ids, compute_value_std(table.read(), damage.intact_ids))
    with model.load_frozen_model().patched(patch, examples) as frozen, frozen.patched(Patch(start)):
        loss = build_sampled_loss(frozen, probabilities, config.query_text_length, config.seed)
        result = train_rows(frozen, [rows], examples, loss, training)
    # The polish goes on training a mask token, but would not train a start token.
    finalized_ids = {} if model.is_encoder else {table.name: [token_id]}
    return StepResult(
        result.patch, "", result.losses, frozen.precision, finalized_ids=finalized_ids
    )
