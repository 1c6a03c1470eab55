from typing import Annotated

from pydantic import Field

from embedding_repair.core.config import (
    ConfigSection,
    Count,
    Fraction,
    NonNegative,
    Positive,
    Seed,
    Size,
    Warmup,
)


class DistillationConfig(ConfigSection):
    enabled: bool = True
    contexts: Size | None = None
    left_length: Annotated[int, Field(ge=2)] = 8
    right_length: Count = 10
    max_steps: Size = 2000
    lr: Positive = 0.07
    batch_size: Size = 16
    warmup: Warmup = 0.05
    pooled_weight: NonNegative = 16.0
    compared_tokens: Size = 4096
    output_mix: Fraction = 0.3
    tied_output_mix: Fraction = 0.5
    continuation_weight: NonNegative = 0.25
    max_continuation_loss: NonNegative = 8.0
    seed: Seed = 0
