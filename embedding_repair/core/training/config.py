"""What one run of the training loop is given."""

import math
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from embedding_repair.core.config import ConfigSection, Schedule


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """The run takes `steps`, or else `epochs` up to `max_steps`."""

    title: str
    batch_size: int
    lr: float
    seed: int
    steps: int | None = None
    epochs: float = 1.0
    max_steps: float = math.inf
    warmup: float = 0.0
    schedule: Schedule = "linear"
    weight_decay: float = 0.0
    normalize: bool = False
    dropout: bool = False
    awp: float = 0.0
    awp_start: float = 0.0
    # The loss of an example without a trainable row is constant, so it need not be computed.
    skips_unaffected: bool = False
    # The steps of the same schedule that an earlier run took, and that a later one will take.
    earlier_steps: int = 0
    later_steps: int = 0

    @classmethod
    def from_section(cls, title: str, section: ConfigSection, **overrides: Any) -> Self:
        """Take every field that `section` has under the same name."""
        names = cls.__dataclass_fields__.keys() & type(section).model_fields.keys()
        return cls(title=title, **{name: getattr(section, name) for name in names} | overrides)

    def count_steps(self, example_count: int) -> int:
        if self.steps is not None:
            return self.steps
        steps = math.ceil(self.epochs * math.ceil(example_count / self.batch_size))
        return int(min(steps, self.max_steps))

    def compute_lr_factor(self, step: int, total_steps: int) -> float:
        warmup_factor = (step + 1) / max(self.warmup * total_steps, 1)
        remaining = min((total_steps - step) / max((1 - self.warmup) * total_steps, 1), 1)
        cosine = (1 - math.cos(math.pi * remaining)) / 2
        return min(
            warmup_factor, {"constant": 1, "linear": remaining, "cosine": cosine}[self.schedule]
        )


@dataclass(frozen=True)
class ParameterGroup:
    """Tensors that are trained in place, beside the rows."""

    params: list[Tensor]
    lr: float
    weight_decay: float = 0.0


@dataclass(frozen=True)
class TrainableRows:
    """Rows of one table. `lr_scales` multiplies the learning rate of each, or of all.

    With a `basis`, the optimizer works in those coordinates.
    """

    table: str
    ids: Tensor
    lr_scales: Tensor | float = 1.0
    basis: Tensor | None = None
