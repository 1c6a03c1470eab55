from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from embedding_repair.core.config import (
    ClassWeights,
    ConfigSection,
    Count,
    Epochs,
    FinetuneConfig,
    Fraction,
    NonNegative,
    OpenFraction,
    Positive,
    Schedule,
    Seed,
    Size,
    Warmup,
)


class PolishConfig(ConfigSection):
    best_start: bool = True
    check_labels: bool = True
    rows: Literal["frequent", "special"] = "frequent"
    min_count: Size = 2
    epochs: Epochs = 1.0
    lr: Positive = 9e-4
    scale_lr: bool = True
    batch_size: Size = 16
    warmup: Warmup = 0.1
    schedule: Schedule = "linear"
    normalise: bool = True
    weight_decay: NonNegative = 0.0
    dropout: bool = False
    class_weights: ClassWeights = "balanced"
    min_weight: NonNegative = 0.0
    max_weight: Positive | None = None
    full_step_count: Count = 20
    patience: Count = 0
    validation_share: OpenFraction = 0.1
    awp: NonNegative = 0.0
    awp_start: Fraction = 0.5
    pseudo_labels: bool = False
    pseudo_confidence: Fraction = 0.8
    share_steps: bool = True
    seed: Seed = 0


class LanguageConfig(ConfigSection):
    epochs: Epochs = 1.5
    max_steps: Size = 2000
    lr: Positive = 0.05
    warmup: Warmup = 0.05
    batch_size: Size = 8
    full_step_count: Count = 20
    softmax_count: Positive = 16.0
    softmax_smoothing: Positive = 0.3
    copying_min_loss: NonNegative = 0.08
    copying_max_steps: Size = 100
    copying_lr_scale: Positive = 2.0
    copying_text_length: Size = 24
    scored_texts: Annotated[int, Field(ge=2)] = 128


class PolishSections(NamedTuple):
    """The step reads three sections of params.yaml."""

    polish: PolishConfig
    language: LanguageConfig
    finetune: FinetuneConfig
