"""Training rows on a masked language modeling loss.

A fine-tuned encoder is still a masked language model that has lost its head. A new, tied head is
trained together with the broken rows.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from embedding_repair.core.examples import IGNORE_INDEX, Batch, Example
from embedding_repair.core.model_context import ModelContext
from embedding_repair.core.runtime.frozen_model import FrozenModel
from embedding_repair.core.runtime.hardware import should_train_in_bf16
from embedding_repair.core.runtime.sparse_states import SparseHiddenStates
from embedding_repair.core.state import RowOrigin, StepResult
from embedding_repair.core.training.config import ParameterGroup, TrainableRows, TrainingConfig
from embedding_repair.core.training.loop import train_rows
from embedding_repair.core.training.statistics import (
    compute_damping,
    compute_scale_to_bert,
    count_tokens,
)
from embedding_repair.steps.context.config import ContextConfig
from embedding_repair.steps.context.masking import TokenMasker

# The sample from which the head standardizes its inputs.
STATISTICS_TOKEN_COUNT = 6000
# The CPU's bf16 kernels are compiled for each new shape, so the head's rows are padded to this.
ROW_MULTIPLE = 32


def train_masked_model(
    model: ModelContext,
    frozen: FrozenModel,
    texts: Sequence[Example],
    depth: int,
    token_ids: Tensor,
    document_counts: Tensor,
    config: ContextConfig,
) -> StepResult:
    vocabulary, matrix = model.vocabulary, frozen.embedding.matrix
    counts = count_tokens((text.ids for text in texts), len(document_counts))
    counts[vocabulary.special_ids] = 0
    output_ids = counts.argsort(descending=True, stable=True)[: config.head_vocabulary_size]
    if len(output_ids := output_ids[counts[output_ids] >= 2]) < 2:
        return StepResult.skip("the texts contain too few different words")

    # Very frequent tokens are masked less often, as they teach less.
    output_counts, rates = counts[output_ids], torch.zeros(len(matrix))
    weights = (output_counts / config.subsampling_count).clamp_min(1).rsqrt()
    rates[output_ids] = (
        config.mask_rate * weights * output_counts.sum() / (weights * output_counts).sum()
    ).clamp_max(max(config.mask_rate, 0.5))
    masker = TokenMasker(frozen, depth, vocabulary.tokenizer.mask_token_id, rates, config.seed)
    scale = compute_scale_to_bert(matrix, model.damage.input_table.intact_ids)
    states, _, _ = masker.collect_states(texts, STATISTICS_TOKEN_COUNT)
    label_counts = counts * rates[: len(counts)]
    head = _TiedHead(
        frozen, states, output_ids, token_ids, label_counts, config.head_init_scale / scale
    )
    compute_states = SparseHiddenStates(frozen, depth, max(texts, key=lambda text: len(text.ids)))

    def compute_loss(batch: Batch) -> Tensor:
        masked, is_masked = masker.mask_batch(batch)
        return head.compute_loss(compute_states(masked, is_masked), batch.ids[is_masked])

    epochs = config.epochs * model.task.context_policy.epoch_fraction
    training = TrainingConfig.from_section("Masked language modeling", config, epochs=epochs)
    head_groups = [
        ParameterGroup([head.weight], config.head_lr / scale),
        ParameterGroup([head.bias], config.head_bias_lr_scale * config.head_lr),
    ]
    lr_scales = scale * compute_damping(document_counts[token_ids], config.full_step_count)
    # The separator is in every text, and must remain the attention sink.
    lr_scales[token_ids == vocabulary.sequences.boundary_ids[1]] *= config.separator_lr_scale
    rows = TrainableRows(frozen.table_name, token_ids, lr_scales)
    result = train_rows(frozen, [rows], texts, compute_loss, training, head_groups)
    return StepResult(result.patch, "", result.losses, frozen.precision, RowOrigin.TRAINED)


class _TiedHead:
    """Scores a hidden state against the input rows of `output_ids`."""

    def __init__(
        self,
        frozen: FrozenModel,
        states: Tensor,
        output_ids: Tensor,
        trainable_ids: Tensor,
        label_counts: Tensor,
        init_scale: float,
    ) -> None:
        device, is_trainable = frozen.device, torch.isin(output_ids, trainable_ids)
        fixed_ids, trainable_ids = output_ids[~is_trainable], output_ids[is_trainable]
        output_ids = torch.cat([fixed_ids, trainable_ids])
        self.embedding, self.trainable_ids = frozen.embedding, trainable_ids.to(device)
        self.index_map = frozen.embedding.build_index_map(output_ids.to(device))
        self.uses_bf16 = should_train_in_bf16(frozen.config, frozen.precision)
        # Most rows never change, so they are gathered and rounded once.
        dtype = torch.bfloat16 if self.uses_bf16 else torch.float32
        self.fixed_rows = frozen.embedding.matrix[fixed_ids.to(device)].to(dtype)
        states = states.to(device)
        self.mean, self.std = states.mean(0), states.std(0).clamp_min(1e-6)
        # The residual stream keeps the rows' coordinates, so the identity is a good start.
        weight = torch.zeros(len(self.mean), self.fixed_rows.shape[1], device=device)
        if len(weight) == weight.shape[1]:
            weight += torch.diag(init_scale * self.std / self.std.mean())
        self.weight = weight.requires_grad_()
        self.bias = label_counts[output_ids].log().to(device).requires_grad_()

    def compute_loss(self, states: Tensor, label_ids: Tensor) -> Tensor:
        padding = -len(states) % ROW_MULTIPLE
        states = F.pad(states, (0, 0, 0, padding))
        labels = F.pad(self.index_map[label_ids], (0, padding), value=IGNORE_INDEX)
        with torch.autocast(states.device.type, torch.bfloat16, enabled=self.uses_bf16):
            projected = (states - self.mean) / self.std @ self.weight
            row_groups = self.fixed_rows, self.embedding.get_rows(self.trainable_ids)
            logits = [projected @ rows.T for rows in row_groups]
        return F.cross_entropy(torch.cat(logits, 1).float() + self.bias, labels, reduction="sum")
