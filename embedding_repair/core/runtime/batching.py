"""Batching examples of similar length, to minimize padding."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from embedding_repair.core.examples import IGNORE_INDEX, Batch, Example


def collate_examples(
    examples: Sequence[Example], indices: list[int], pad_id: int, device: torch.device
) -> Batch:
    rows = [
        row for item in examples for row in (item.split_sequences() if item.lengths else [item])
    ]
    lengths = torch.tensor([len(row.ids) for row in rows])
    max_length = int(lengths.max())

    def move_to_device(tensor: Tensor) -> Tensor:
        # Only CUDA copies the source before it returns; MPS would read freed memory later.
        return tensor.to(device, non_blocking=device.type == "cuda")

    def pad_lists(lists: list[list[int]], value: int, length: int = max_length) -> Tensor:
        return move_to_device(torch.tensor([row + [value] * (length - len(row)) for row in lists]))

    segments, labels = [row.segments or [] for row in rows], [row.labels or [] for row in rows]
    return Batch(
        indices,
        pad_lists([row.ids for row in rows], pad_id),
        move_to_device(torch.arange(max_length) < lengths[:, None]),
        pad_lists(segments, 0) if any(segments) else None,
        pad_lists(labels, IGNORE_INDEX, max(map(len, labels))) if any(labels) else None,
        pad_id,
        examples,
    )


def split_micro_batches(
    examples: Sequence[Example], indices: Iterable[int], max_tokens: int, max_padding: int
) -> Iterator[list[int]]:
    """Split `indices` into groups that bound both the tokens and the padding in a forward pass."""
    group: list[int] = []
    token_count = 0
    for index in sorted(indices, key=lambda index: len(examples[index].ids)):
        length = len(examples[index].ids)
        padding = len(group) * length - token_count
        if group and ((len(group) + 1) * length > max_tokens or padding > max_padding):
            yield group
            group, token_count = [], 0
        group.append(index)
        token_count += length
    if group:
        yield group


def sample_epoch_batches(
    examples: Sequence[Example], batch_size: int, generator: torch.Generator
) -> list[list[int]]:
    """Return each index once, in length-sorted batches that come in random order."""
    shuffled: list[int] = torch.randperm(len(examples), generator=generator).tolist()
    by_length = sorted(shuffled, key=lambda index: len(examples[index].ids))
    batches = [
        by_length[start : start + batch_size] for start in range(0, len(examples), batch_size)
    ]
    return [batches[index] for index in torch.randperm(len(batches), generator=generator).tolist()]
