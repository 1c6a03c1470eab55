"""Small forward passes that show how a model behaves, whatever its architecture."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from embedding_repair.core.checkpoint.chunks import sample_evenly
from embedding_repair.core.examples import IGNORE_INDEX, MAX_TRAINING_LENGTH, Example
from embedding_repair.core.runtime.lm_head import remap_labels
from embedding_repair.core.runtime.runner import ModelRunner
from embedding_repair.core.utils.errors import RepairError, get_first_line

TOKEN_COUNT, LM_HEAD_VALUE_COUNT = 192, 2**25


class CalibrationBatch:
    def __init__(self, runner: ModelRunner, examples: Sequence[Example]) -> None:
        examples = [
            example if example.labels or example.lengths else runner.task.apply_objective(example)
            for example in examples
        ]
        self.runner, self.batch = runner, runner.create_batch(examples, range(len(examples)))

    @classmethod
    def sample(cls, runner: ModelRunner, examples: Sequence[Example]) -> "CalibrationBatch":
        """Take a few of the longer examples."""
        by_length, end = sorted(examples, key=lambda item: len(item.ids)), len(examples) * 2 // 3
        count = TOKEN_COUNT // len(by_length[end].ids)
        return cls(runner, [*map(_truncate_example, by_length[max(end - count, 0) : end + 1])])

    def compute_outputs(self, forward: Callable[[], Tensor] | None = None) -> Tensor:
        """Return the task's outputs, or those of `forward`, differentiable by the input rows."""
        embedding, ids = self.runner.embedding, self.batch.ids[self.batch.attention_mask].unique()
        self._rows = embedding.matrix[ids].float().nan_to_num(0, 0, 0).requires_grad_()
        try:
            with embedding.substitute_rows(embedding.build_index_map(ids), self._rows):
                return (forward or self._forward)()
        except (ValueError, ImportError) as error:
            # How transformers reports a missing input or package.
            message = f"Cannot run {self.runner.name} on texts: {get_first_line(error)}"
            raise RepairError(message) from error

    @torch.enable_grad()
    def compute_gradient(self) -> Tensor:
        return torch.autograd.grad(self.compute_outputs()[:, 0].sum(), self._rows)[0]

    def _forward(self) -> Tensor:
        """A sample of a large LM head shows as much as the whole."""
        runner, batch = self.runner, self.batch
        if runner.lm_head is None or batch.labels is None:
            return runner.compute_outputs(batch)
        row_count, hidden_size = runner.lm_head.weight.shape
        all_ids = torch.arange(row_count, device=runner.device)
        sampled_ids = sample_evenly(all_ids, LM_HEAD_VALUE_COUNT // hidden_size)
        label_ids = batch.labels[batch.labels != IGNORE_INDEX]
        ids = torch.cat([sampled_ids, batch.ids[batch.attention_mask], label_ids]).unique()
        with runner.lm_head.restrict_vocabulary(ids, is_trainable=False):
            result = runner.run(batch)
        remapped = replace(batch, labels=remap_labels(ids, batch.labels))
        return runner.task.head.extract_outputs(result, remapped)


def _truncate_example(example: Example) -> Example:
    """The backward pass needs all activations, which a long sequence cannot afford."""
    longest = max(example.split_sequences(), key=lambda sequence: len(sequence.ids))
    if len(longest.ids) <= MAX_TRAINING_LENGTH:
        return example
    return Example(longest.ids[: MAX_TRAINING_LENGTH - 1] + longest.ids[-1:])


def is_padding_invariant(runner: ModelRunner, example: Example) -> bool:
    short = example.ids[:-1][:2] + example.ids[-1:]
    pair = [Example(short), Example(short[:1] * 3 + short)]
    unpadded, padded = (
        CalibrationBatch(runner, examples).compute_outputs()[0].detach()
        for examples in (pair[:1], pair)
    )
    return torch.allclose(unpadded, padded[: len(unpadded)], rtol=1e-3, atol=1e-3)
