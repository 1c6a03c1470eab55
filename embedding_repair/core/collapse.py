"""Detecting, without labels, that a model's outputs have stopped depending on its input."""

from collections.abc import Sequence

import torch

from embedding_repair.core.checkpoint.patch import Patch
from embedding_repair.core.checkpoint.vocabulary import Vocabulary
from embedding_repair.core.examples import Example
from embedding_repair.core.runtime.frozen_model import FrozenModel

WINDOW_COUNT, WINDOW_LENGTH = 64, 20
COLLAPSE_NOTE = "the trained rows made the outputs ignore the input"


def causes_collapse(
    model: FrozenModel, vocabulary: Vocabulary, texts: Sequence[Example], patch: Patch
) -> bool:
    """Return whether `patch`, on top of the current weights, removes most input dependence."""
    windows = sample_windows(vocabulary, texts)
    threshold = model.task.head.min_retained_dependence * measure_input_dependence(model, windows)
    with model.patched(patch):
        return measure_input_dependence(model, windows) < threshold


def sample_windows(vocabulary: Vocabulary, texts: Sequence[Example]) -> list[Example]:
    """Return windows of equal length, in which only the tokens can make the outputs differ."""
    sequences, sample = (
        vocabulary.sequences,
        texts[:: len(texts) // (WINDOW_COUNT * WINDOW_LENGTH) + 1],
    )
    bodies = [sequences.strip_special_tokens(text.ids) or [sequences.blank_id] for text in sample]
    # Half of the texts are long enough for a window of the median length.
    length = min(sorted(map(len, bodies))[len(bodies) // 2], WINDOW_LENGTH)
    windows = [
        body[start : start + length]
        for body in bodies
        for start in range(0, len(body) - length + 1, length)
    ]
    stride = (len(windows) - 1) // WINDOW_COUNT + 1
    return [Example(sequences.add_special_tokens(window)) for window in windows[::stride]]


@torch.no_grad()
def measure_input_dependence(model: FrozenModel, windows: Sequence[Example]) -> float:
    batches = (model.create_batch(windows, part) for part in model.split_micro_batches(windows))
    with model.autocast():
        features = [model.task.head.extract_features(model.run(batch), batch) for batch in batches]
    return model.task.head.measure_input_dependence(torch.cat(features).cpu().double().numpy())
