"""Encoded inputs, singly and in batches. Nothing here imports torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

# Outputs have one entry for each example: a row of numbers or, where their length varies, a dict.
Array = NDArray[Any]
# For each example, its target or a prediction of it, such as a class index.
Targets = Sequence[Any]
IGNORE_INDEX = -100
# Default lengths in tokens. The last exceeds any input, so that only the model's limit applies.
WINDOW_LENGTH, MAX_TRAINING_LENGTH, UNLIMITED_LENGTH = 128, 512, 2**24


class Example(NamedTuple):
    """One encoded input. No split separates examples of the same `group`."""

    ids: list[int]
    segments: list[int] | None = None
    target: Any = None
    group: int = -1
    # For a language model: the token to predict at each position, or IGNORE_INDEX.
    labels: list[int] | None = None
    # Set if `ids` concatenates several sequences that the model reads separately.
    lengths: list[int] | None = None
    # Where the task reads its outputs, in that task's own format.
    positions: Any = None

    @classmethod
    def from_sequences(cls, sequences: Sequence[tuple[list[int], list[int] | None]]) -> "Example":
        ids = [token_id for token_ids, _ in sequences for token_id in token_ids]
        segments = [segment for ids, types in sequences for segment in types or [0] * len(ids)]
        lengths = [len(token_ids) for token_ids, _ in sequences]
        return cls(ids, segments if any(segments) else None, lengths=lengths)

    def split_sequences(self) -> list["Example"]:
        """Return each sequence as a plain text."""
        if not self.lengths:
            return [self._replace(positions=None)]
        ends = zip(accumulate(self.lengths), self.lengths, strict=True)
        spans = [slice(end - length, end) for end, length in ends]
        return [Example(self.ids[span], self.segments and self.segments[span]) for span in spans]


@dataclass(frozen=True)
class Batch:
    """Padded examples, with one row for each sequence. `indices` locates them in their list."""

    indices: list[int]
    ids: "Tensor"
    attention_mask: "Tensor"
    segments: "Tensor | None" = None
    labels: "Tensor | None" = None
    pad_id: int = 0
    examples: Sequence[Example] = ()

    @property
    def model_inputs(self) -> dict[str, Any]:
        segments = {} if self.segments is None else {"token_type_ids": self.segments}
        return {"input_ids": self.ids, "attention_mask": self.attention_mask.long(), **segments}

    @property
    def has_only_ids(self) -> bool:
        is_structured = any(example.lengths or example.positions for example in self.examples)
        return self.segments is None and self.labels is None and not is_structured
