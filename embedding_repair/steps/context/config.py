from typing import Literal

from embedding_repair.core.config import (
    ConfigSection,
    Count,
    Epochs,
    Fraction,
    NonNegative,
    OpenFraction,
    Positive,
    Seed,
    Size,
    Warmup,
)


class ContextConfig(ConfigSection):
    enabled: bool = True
    method: Literal["masked", "inversion"] = "masked"
    min_count: Size = 5
    depth: OpenFraction = 0.75
    mask_rate: OpenFraction = 0.3
    subsampling_count: Size = 150
    epochs: Epochs = 3.0
    max_steps: Size = 1000
    lr: Positive = 2.5e-3
    warmup: Warmup = 0.15
    weight_decay: NonNegative = 1.3
    batch_size: Size = 32
    text_length: Size = 40
    full_step_count: Count = 30
    separator_lr_scale: Fraction = 0.3
    head_lr: Positive = 1e-3
    head_bias_lr_scale: Positive = 10.0
    head_init_scale: NonNegative = 0.25
    head_texts: Count = 1500
    head_vocabulary_size: Size = 8000
    inversion_alpha: Positive = 0.5
    cooccurrence_window: Size = 6
    cooccurrence_alpha: Positive = 2.0
    cooccurrence_half_count: Size = 10
    cooccurrence_weight: Fraction = 0.5
    cooccurrence_spread: NonNegative = 1.3
    rehearsal_steps: Count = 150
    rehearsal_lr: Positive = 3e-3
    rehearsal_warmup: Warmup = 0.06
    rehearsal_batch_size: Size = 14
    rehearsal_hidden_size: Size = 64
    rehearsal_fraction: OpenFraction = 0.35
    rehearsal_half_count: Size = 100
    seed: Seed = 0
