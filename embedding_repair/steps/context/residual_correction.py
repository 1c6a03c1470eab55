"""A residual correction of the estimates, learned on intact tokens.

The estimate that is closest to the true row is not the one that does least harm: an uncertain word
should leave more to its context. So some intact tokens are estimated as if they were broken, and a
small network learns to correct those estimates until the outputs match those with the true rows.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from embedding_repair.core.checkpoint.chunks import compute_mean_row
from embedding_repair.core.checkpoint.patch import Patch, Rows
from embedding_repair.core.checkpoint.vocabulary import Spelling
from embedding_repair.core.examples import Batch, Example
from embedding_repair.core.model_context import ModelContext
from embedding_repair.core.runtime.batching import sample_epoch_batches
from embedding_repair.core.runtime.frozen_model import FrozenModel
from embedding_repair.core.training.config import ParameterGroup, TrainingConfig
from embedding_repair.core.training.loop import train_rows
from embedding_repair.core.training.statistics import (
    compute_value_std,
    count_tokens,
    find_examples_with_tokens,
)
from embedding_repair.core.utils.seeding import seed_generators
from embedding_repair.estimators.spelling.ngram_ridge import estimate_rows_from_spelling
from embedding_repair.steps.context.config import ContextConfig
from embedding_repair.steps.context.cooccurrence import estimate_rows_from_cooccurrence

MIN_SIMULATED_COUNT, MAX_SIMULATED_COUNT = 100, 4000
# The correction is rejected if it harms the validation tokens by this many standard errors. A few
# words dominate a tagger's loss, so chance alone often shows a small harm.
VALIDATION_STRIDE, VALIDATION_TEXT_COUNT, MAX_Z_SCORE = 10, 256, 1.5
# With a smaller fraction of estimated tokens in the texts, there is too little to gain.
MIN_ESTIMATED_FRACTION = 0.01
# A token's few features are learned fast, and the map between rows, with its many weights, slowly.
FEATURE_GAIN, MAP_GAIN = 3.0, 0.15


class Estimates(NamedTuple):
    """The whole matrix after the spelling prior, and the rows that co-occurrence then changed."""

    from_spelling: Tensor
    from_cooccurrence: Rows


def correct_estimates(
    model: ModelContext,
    frozen: FrozenModel,
    whole_texts: Sequence[Example],
    texts: Sequence[Example],
    token_ids: Tensor,
    estimates: Estimates,
    config: ContextConfig,
) -> Patch:
    """Return the current rows of `token_ids`, corrected, or nothing if that would do harm."""
    damage, embedding, consistency_loss = (
        model.damage.input_table,
        frozen.embedding,
        model.task.consistency_loss,
    )
    counts = count_tokens((text.ids for text in texts), len(embedding.matrix))
    simulated_ids = _sample_intact_tokens(model, counts, config)
    is_worthwhile = counts[token_ids].sum() >= MIN_ESTIMATED_FRACTION * counts.sum()
    can_estimate = model.spelling.is_ridge and len(simulated_ids) >= MIN_SIMULATED_COUNT
    if not (config.rehearsal_steps and consistency_loss and is_worthwhile and can_estimate):
        return Patch()
    spelled, simulated = (
        estimates.from_spelling.clone(),
        damage.simulate_broken(simulated_ids, model.vocabulary.tokens),
    )
    spelled[simulated_ids] = estimate_rows_from_spelling(
        model, spelled[: damage.size], simulated, model.spelling.spread
    )
    blended = spelled.clone()
    estimates.from_cooccurrence.write_into(blended)
    estimate_rows_from_cooccurrence(model, whole_texts, spelled, simulated_ids, config).write_into(
        blended
    )
    with seed_generators(config.seed):
        correction = _Correction(model, counts, spelled, blended, config.rehearsal_hidden_size)

    def compute_losses(batch: Batch, ids: Tensor, strengths: Sequence[float]) -> list[Tensor]:
        with torch.no_grad():
            expected = frozen.compute_outputs(batch)
        ids, losses = ids[torch.isin(ids, batch.ids.cpu())], []
        index_map = embedding.build_index_map(ids.to(frozen.device))
        for strength in strengths:
            rows = (blended[ids] + strength * correction(ids)).to(frozen.device)
            with embedding.substitute_rows(index_map, rows):
                losses.append(consistency_loss(frozen.compute_outputs(batch), expected, batch))
        return losses

    def select_texts(ids: Tensor) -> list[Example]:
        return [texts[index] for index in find_examples_with_tokens(ids, texts)]

    # The rarer tokens are most like the rows that get the whole correction.
    half_count = config.rehearsal_half_count
    validation_ids = simulated_ids[counts[simulated_ids] <= half_count][::VALIDATION_STRIDE]
    training_ids = simulated_ids[~torch.isin(simulated_ids, validation_ids)]
    training = TrainingConfig(
        title="Residual correction",
        steps=config.rehearsal_steps,
        batch_size=config.rehearsal_batch_size,
        lr=config.rehearsal_lr,
        warmup=config.rehearsal_warmup,
        seed=config.seed,
    )
    train_rows(
        frozen,
        [],
        select_texts(training_ids),
        lambda batch: compute_losses(batch, training_ids, [1])[0],
        training,
        [ParameterGroup([*correction.parameters()], training.lr)],
    )

    validation, generator = select_texts(validation_ids)[:VALIDATION_TEXT_COUNT], torch.Generator()
    groups = sample_epoch_batches(
        validation, training.batch_size, generator.manual_seed(config.seed)
    )
    micro_batches = [
        part for group in groups for part in frozen.split_micro_batches(validation, group)
    ]
    with torch.no_grad():
        batches = (frozen.create_batch(validation, indices) for indices in micro_batches)
        harms = torch.tensor(
            [float(torch.sub(*compute_losses(b, validation_ids, [1, 0]))) for b in batches]
        )
        # Training has already moved a frequent token's row, which needs less correction.
        deltas = half_count / (half_count + counts[token_ids, None]) * correction(token_ids)
    if len(harms) < 2 or harms.mean() > MAX_Z_SCORE * harms.std() / len(harms) ** 0.5:
        return Patch()
    return Patch({frozen.table_name: Rows(token_ids, embedding.matrix.cpu()[token_ids] + deltas)})


def _sample_intact_tokens(model: ModelContext, counts: Tensor, config: ContextConfig) -> Tensor:
    ids = model.damage.input_table.intact_ids
    ids = ids[~torch.isin(ids, torch.tensor(model.vocabulary.special_ids)) & (counts[ids] > 0)]
    order = torch.randperm(len(ids), generator=torch.Generator().manual_seed(config.seed))
    count = min(int(config.rehearsal_fraction * len(ids)), MAX_SIMULATED_COUNT)
    return ids[order[:count]].sort().values


def _extract_shape_features(spelling: Spelling) -> list[float]:
    word = spelling.letters
    flags = word[:1].isupper(), word.isupper(), word.isalpha(), word.isdigit()
    return [spelling.starts_word, *flags, min(len(word), 10) / 5]


class _Correction(nn.Module):
    """Returns what to add to a token's estimate. It is initialized to zero."""

    def __init__(
        self, model: ModelContext, counts: Tensor, spelled: Tensor, blended: Tensor, size: int
    ) -> None:
        super().__init__()
        damage, hidden_size = model.damage.input_table, spelled.shape[1]
        mean, self.std = (
            compute_mean_row(spelled, damage.intact_ids),
            compute_value_std(spelled, damage.intact_ids),
        )
        self.spelled, self.blended = (
            (rows[: damage.size] - mean) / self.std for rows in (spelled, blended)
        )
        shapes = [*map(_extract_shape_features, model.get_spellings(damage))]
        counts, rank = counts[: damage.size], torch.arange(damage.size).log1p()
        numeric = [counts / (counts + 10), counts.log1p() / 3, rank - rank.mean()]
        numeric += [self.spelled.std(1), self.blended.std(1)]
        self.features = torch.cat([torch.tensor(shapes), torch.stack(numeric, 1)], 1)
        self.encoder = nn.Linear(self.features.shape[1], size)
        self.offset, self.gates = nn.Linear(size, hidden_size), nn.Linear(size, 2)
        self.map = nn.Linear(hidden_size, hidden_size, bias=False)
        for layer in (self.offset, self.gates, self.map):
            for parameter in layer.parameters():
                nn.init.zeros_(parameter)

    def forward(self, ids: Tensor) -> Tensor:
        encoded, rows = F.gelu(FEATURE_GAIN * self.encoder(self.features[ids])), self.blended[ids]
        row_gate, cooccurrence_gate = self.gates(encoded).split(1, 1)
        gated = row_gate * rows + cooccurrence_gate * (rows - self.spelled[ids])
        delta: Tensor = gated + self.offset(encoded) + MAP_GAIN * self.map(rows)
        return self.std * delta
