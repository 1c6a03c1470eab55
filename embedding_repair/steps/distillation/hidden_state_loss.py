"""The distillation loss of an encoder."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from embedding_repair.core.examples import Batch
from embedding_repair.core.runtime.frozen_model import FrozenModel
from embedding_repair.steps.distillation.config import DistillationConfig
from embedding_repair.steps.distillation.examples import DistillationExample, create_teacher_batch


@dataclass
class HiddenStateLoss:
    """The cosine distance of the final hidden states, for each token and mean-pooled."""

    frozen: FrozenModel
    examples: Sequence[DistillationExample]
    config: DistillationConfig

    def __call__(self, batch: Batch) -> Tensor:
        teacher_batch, starts, ends = create_teacher_batch(self.frozen, self.examples, batch)
        with torch.no_grad():
            teacher = self.frozen.compute_final_states(teacher_batch)
        positions = torch.arange(teacher.shape[1], device=teacher.device)
        is_in_span = ((positions >= starts[..., None]) & (positions <= ends[..., None])).float()
        expected, student = (
            F.normalize(is_in_span, 1, 2) @ teacher,
            self.frozen.compute_final_states(batch),
        )
        token_losses = (1 - F.cosine_similarity(student, expected, dim=2)) * (ends >= 0)
        student_sums = (student * batch.attention_mask[..., None]).sum(1)
        teacher_sums = (teacher * teacher_batch.attention_mask[..., None]).sum(1)
        pooled_losses = (
            1 - F.cosine_similarity(student_sums, teacher_sums)
        ) * batch.attention_mask.sum(1)
        return token_losses.sum() + self.config.pooled_weight * pooled_losses.sum()
