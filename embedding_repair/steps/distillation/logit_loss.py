"""The distillation loss of a decoder, and its added words' initial output rows."""

from collections.abc import Sequence
from itertools import groupby, islice

import torch
import torch.nn.functional as F
from torch import Tensor

from embedding_repair.core.checkpoint.patch import Rows
from embedding_repair.core.checkpoint.subwords import Subwords
from embedding_repair.core.examples import Batch, Example
from embedding_repair.core.runtime.frozen_model import FrozenModel
from embedding_repair.core.utils.log import track_progress
from embedding_repair.estimators.logit_calibration import LMHeadInputs
from embedding_repair.steps.distillation.config import DistillationConfig
from embedding_repair.steps.distillation.examples import DistillationExample, create_teacher_batch

STATE_SAMPLE_SIZE, EXAMPLES_PER_WORD = 512, 4


class LogitKLLoss:
    """A word is as likely as its first subword, times the probability that the others follow."""

    @torch.no_grad()
    def __init__(
        self,
        frozen: FrozenModel,
        examples: Sequence[DistillationExample],
        words: dict[int, Subwords],
        inputs: LMHeadInputs,
        config: DistillationConfig,
    ) -> None:
        self.frozen, self.examples, self.words = frozen, examples, words
        self.inputs, self.config = inputs, config
        self.word_ids = torch.tensor([*words], device=frozen.device)
        self.first_ids = self.word_ids.new_tensor([word.ids[0] for word in words.values()])
        other_ids = torch.arange(inputs.damage.size, device=frozen.device)
        other_ids = other_ids[~torch.isin(other_ids, self.word_ids)]
        states = inputs.states[:: len(inputs.states) // STATE_SAMPLE_SIZE + 1]
        _, probabilities = inputs.compute_softmax_statistics(states, other_ids)
        count = min(config.compared_tokens, len(other_ids))
        self.compared_ids = other_ids[probabilities.topk(count).indices]
        self.logit_offsets = self._measure_continuations()

    def initialize_output_rows(self, *, is_tied: bool) -> Rows:
        """On average, each logit is that of the first subword plus the word's offset."""
        inputs, first_rows = self.inputs, self.inputs.matrix[self.first_ids].float()
        means = torch.stack(
            [inputs.matrix[word.ids].float().mean(0) for word in self.words.values()]
        )
        mix = self.config.tied_output_mix if is_tied else self.config.output_mix
        deltas = mix * (means - first_rows)
        shifts = self.logit_offsets / inputs.logit_scale - deltas @ inputs.states.mean(0)
        return Rows(self.word_ids.cpu(), inputs.shift_rows(first_rows + deltas, shifts).cpu())

    def __call__(self, batch: Batch) -> Tensor:
        teacher_batch, _, ends = create_teacher_batch(self.frozen, self.examples, batch)
        has_span, rows = ends >= 0, torch.arange(len(ends), device=ends.device)[:, None]
        with torch.no_grad():
            teacher = self.frozen.compute_final_states(teacher_batch)[rows, ends][has_span]
            expected = self._compute_logits(teacher, torch.cat([self.first_ids, self.compared_ids]))
            expected[:, : len(self.word_ids)] += self.logit_offsets
        student = self.frozen.compute_final_states(batch)[has_span]
        actual = self._compute_logits(student, torch.cat([self.word_ids, self.compared_ids]))
        return F.kl_div(
            actual.log_softmax(1), expected.log_softmax(1), reduction="sum", log_target=True
        )

    def _compute_logits(self, states: Tensor, ids: Tensor) -> Tensor:
        with self.inputs.lm_head.restrict_vocabulary(ids):
            logits: Tensor = self.inputs.logit_scale * self.inputs.lm_head(states)
        return logits

    def _measure_continuations(self) -> Tensor:
        """Return each word's log-probability that its other subwords follow the first.

        In real text they follow far more surely than in our examples, so it is scaled and clamped.
        """
        subword_ids = [token for word in self.words.values() for token in word.ids + word.bare_ids]
        ids, logs = (
            torch.cat([self.compared_ids, self.word_ids.new_tensor(subword_ids)]).unique(),
            [],
        )
        for pairs in self._collect_subword_states().values():
            states, next_ids = zip(*pairs, strict=True)
            logits = self._compute_logits(torch.cat(states), ids)
            labels = torch.searchsorted(ids, torch.cat(next_ids))
            losses = F.cross_entropy(logits, labels, reduction="none").split([*map(len, states)])
            logs.append((-torch.stack([loss.sum() for loss in losses])).exp().mean().log())
        offsets = self.config.continuation_weight * torch.stack(logs)
        return offsets.clamp_min(-self.config.max_continuation_loss)

    def _collect_subword_states(self) -> dict[int, list[tuple[Tensor, Tensor]]]:
        """For a few examples of each word, return the states at its subwords and the next ids."""
        by_word = groupby(self.examples, lambda example: example.word_id)
        sample = [example for _, group in by_word for example in islice(group, EXAMPLES_PER_WORD)]
        spans = [example.spans[example.student.ids.index(example.word_id)] for example in sample]
        texts = [
            Example(e.teacher.ids[: end + 1]) for e, (_, end) in zip(sample, spans, strict=True)
        ]
        pairs: dict[int, list[tuple[Tensor, Tensor]]] = {word_id: [] for word_id in self.words}
        for indices in track_progress(self.frozen.split_micro_batches(texts), "Scoring subwords"):
            batch = self.frozen.create_batch(texts, indices)
            all_states = self.frozen.compute_final_states(batch)
            for index, states, ids in zip(indices, all_states, batch.ids, strict=True):
                start, end = spans[index]
                pairs[sample[index].word_id].append((states[start:end], ids[start + 1 : end + 1]))
        return pairs
