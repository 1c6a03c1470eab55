"""Shifting estimated output rows until their tokens are as likely, on average, as they should be.

One row whose logit is always too high takes the probability of every other token. The final hidden
states share a direction, and moving a row along it adds a constant to its logit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from embedding_repair.core.checkpoint.chunks import compute_mean_row, sample_evenly
from embedding_repair.core.checkpoint.damage import TableDamage
from embedding_repair.core.checkpoint.patch import Patch, Rows
from embedding_repair.core.config import CalibrationConfig
from embedding_repair.core.examples import IGNORE_INDEX, Example
from embedding_repair.core.model_context import ModelContext
from embedding_repair.core.random_texts import sample_random_texts
from embedding_repair.core.ridge import build_spelling_features, predict_sparse_ridge, solve_ridge
from embedding_repair.core.runtime.frozen_model import FrozenModel
from embedding_repair.core.runtime.lm_head import LMHead
from embedding_repair.core.utils.log import track_progress
from embedding_repair.estimators.candidate_rows import select_candidate_rows

# These bound the time and the memory that a large LM head takes.
MAX_STATE_COUNT, PROBE_ROW_COUNT, MAX_MULTIPLICATIONS, CHUNK_LOGIT_COUNT = 4096, 256, 2**38, 2**25
# Regression on logs estimates a median probability, and the mean is about this many times larger.
MEAN_TO_MEDIAN = 2.0
# The log-probability of rows that have no token.
UNUSED_LOG_PROBABILITY = -25.0
# An estimate is discarded if the largest allowed shift leaves its logit this many nats off target.
MAX_LOGIT_ERROR = 3.0


@dataclass(frozen=True)
class LMHeadInputs:
    """A sample of the final hidden `states`. The model multiplies its logits by `logit_scale`."""

    lm_head: LMHead
    damage: TableDamage
    states: Tensor
    logit_scale: float

    @classmethod
    @torch.no_grad()
    def collect(
        cls, frozen: FrozenModel, damage: TableDamage, examples: Sequence[Example]
    ) -> "LMHeadInputs":
        lm_head, states = frozen.lm_head, list[Tensor]()
        assert lm_head is not None
        counts = [sum(label != IGNORE_INDEX for label in item.labels or ()) for item in examples]
        count = int((torch.tensor(counts).cumsum(0) < MAX_STATE_COUNT).sum()) + 1
        micro_batches = frozen.split_micro_batches(examples[:count])
        probe_ids = sample_evenly(damage.intact_ids, PROBE_ROW_COUNT).to(frozen.device)
        with lm_head.restrict_vocabulary(probe_ids):
            for indices in track_progress(micro_batches, "Collecting hidden states"):
                batch = frozen.create_batch(examples, indices)
                logits = frozen.run(batch).logits
                states.append(lm_head.hidden_states[batch.labels != IGNORE_INDEX])
            scale = float(logits[0, 0].std() / lm_head(lm_head.hidden_states[0, :1]).std())
        return cls(lm_head, damage, torch.cat(states), scale)

    @property
    def matrix(self) -> Tensor:
        return self.lm_head.embedding.matrix

    @cached_property
    def bias_direction(self) -> Tensor:
        """The vector whose product with any final state is closest to 1."""
        gram, mean = self._compute_gram_matrix(), self.states.mean(0).cpu().double()
        return (
            solve_ridge(gram, mean, 1e-4 * gram.diagonal().median()).float().to(self.states.device)
        )

    @property
    def max_shift(self) -> Tensor:
        """Where the states share little, a larger shift would dominate the row itself."""
        limit: Tensor = self.damage.typical_norm / self.bias_direction.norm()
        return limit

    def shift_rows(self, rows: Tensor, shifts: Tensor) -> Tensor:
        """Move each row so that its product with any final state rises by its shift."""
        shifts = shifts.nan_to_num(0).clamp(-self.max_shift, self.max_shift)
        return rows + shifts[:, None] * self.bias_direction

    def compute_whitening(self, config: CalibrationConfig, *, is_tied: bool) -> Tensor:
        """Return a basis in which no direction changes the logits far more than the others."""
        values, vectors = torch.linalg.eigh(self._compute_gram_matrix())
        ratios = (values / values.median().clamp_min(1e-6 * values.max())).clamp_min(0.25)
        basis: Tensor = vectors * ratios ** -(
            config.tied_whitening if is_tied else config.whitening
        )
        return basis.T.float()

    def compute_logits(self, states: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
        """Return the logits of the tokens `ids`, if their output rows were `rows`."""
        logits, bias = states @ (rows - self.lm_head.mean_row).T, self.lm_head.bias
        return self.logit_scale * (logits if bias is None else logits + bias[ids.to(states.device)])

    def compute_softmax_statistics(self, states: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Over `ids` alone, return each state's log-sum-exp and each token's mean probability."""
        totals, log_sums = torch.zeros(len(self.matrix), device=states.device), []
        mask = torch.full_like(totals, -torch.inf).index_fill(0, ids.to(states.device), 0)
        chunks = states.split(max(CHUNK_LOGIT_COUNT // len(totals), 1))
        for chunk in track_progress(chunks, "Calibrating logits"):
            logits = self.lm_head(chunk).mul_(self.logit_scale).nan_to_num_(-torch.inf).add_(mask)
            maxima = logits.amax(1)
            sums = logits.sub_(maxima[:, None]).exp_().sum(1)
            log_sums.append(maxima + sums.log())
            totals += sums.reciprocal() @ logits
        return torch.cat(log_sums), totals[ids] / len(states)

    def _compute_gram_matrix(self) -> Tensor:
        # On the CPU, since MPS has no float64.
        return (self.states.T @ self.states).cpu().double() / len(self.states)


@torch.no_grad()
def calibrate_logits(
    model: ModelContext, inputs: LMHeadInputs, ids: Tensor, counts: Tensor | None = None
) -> Patch:
    """Shift the rows of the sorted `ids`. `counts` holds each token's frequency as a label."""
    config, damage = model.calibration, inputs.damage
    states = sample_evenly(inputs.states, MAX_MULTIPLICATIONS // inputs.matrix.numel())
    other_ids = torch.arange(damage.size)
    other_ids = other_ids[~torch.isin(other_ids, ids)]
    other_log_sums, other_means = inputs.compute_softmax_statistics(states, other_ids)
    probabilities = torch.zeros(damage.size).index_put((other_ids,), other_means.cpu())
    expected = _estimate_probabilities(model, damage.select_rows(ids), probabilities)
    if counts is not None:
        total = float(counts.sum())
        expected = (counts[ids] + config.prior_count) / (total + config.prior_count / expected)
    expected = expected.log().to(states.device)
    unused_ids = [row.id for row in damage.broken if damage.matches_tokenizer and not row.token]
    expected[torch.isin(ids, ids.new_tensor(unused_ids))] = UNUSED_LOG_PROBABILITY
    slopes = inputs.logit_scale * states @ inputs.bias_direction

    def compute_shifts(log_probabilities: Tensor) -> Tensor:
        return (expected - log_probabilities.logsumexp(0) + math.log(len(states))) / slopes.mean()

    def compute_relative_logits(rows: Tensor) -> Tensor:
        return inputs.compute_logits(states, ids, rows) - other_log_sums[:, None]

    rows = inputs.matrix[ids.to(states.device)].float()
    logits = compute_relative_logits(rows)
    excess_logits = (compute_shifts(logits).abs() - inputs.max_shift) * slopes.mean()
    if (is_outlier := excess_logits > MAX_LOGIT_ERROR).any():
        # Regression on never-trained neighbors can extrapolate a logit by hundreds of nats.
        mean = compute_mean_row(inputs.matrix, damage.intact_ids)
        mean_logits = compute_relative_logits(mean.expand_as(rows))
        is_outlier &= compute_shifts(mean_logits).abs() < inputs.max_shift
        rows[is_outlier], logits[:, is_outlier] = mean, mean_logits[:, is_outlier]

    # The first shift treats each row as the only one, which a dominant row needs.
    shifts = compute_shifts(logits)
    for _ in range(config.iterations):
        shifted = torch.addr(logits, slopes, shifts)
        shifted -= shifted.logsumexp(1).logaddexp(shifted.new_zeros(()))[:, None]
        shifts += compute_shifts(shifted)
    return Patch({damage.table: Rows(ids, inputs.shift_rows(rows, shifts).cpu())})


def calibrate_on_random_texts(
    model: ModelContext, patch: Patch, damage: TableDamage, ids: Tensor
) -> Patch:
    config, objective = model.calibration, model.task.language_objective
    assert objective is not None
    texts = sample_random_texts(model, config.text_count, config.text_length, config.seed)
    examples = [*map(objective.build_open_example, texts)]
    with model.load_frozen_model().patched(patch, examples) as frozen:
        return calibrate_logits(model, LMHeadInputs.collect(frozen, damage, examples), ids)


def _estimate_probabilities(
    model: ModelContext, damage: TableDamage, probabilities: Tensor
) -> Tensor:
    """A token is about as likely as intact tokens of similar spelling and id."""
    config, spellings = model.calibration, model.get_spellings(damage)
    ids = select_candidate_rows(spellings, damage)
    spellings = [spellings[token_id] for token_id in ids.tolist()]
    features = build_spelling_features(spellings, config.max_ngram, config.id_bins, ids)
    is_intact, is_broken = (
        torch.isin(ids, part).numpy() for part in (damage.intact_ids, damage.ids)
    )
    logs = probabilities[ids[is_intact], None].clamp_min(1e-12).log()
    estimates = predict_sparse_ridge(features[is_intact], logs, features[is_broken], config.alpha)
    return MEAN_TO_MEDIAN * estimates[:, 0].exp() * len(damage.intact_ids) / damage.size
