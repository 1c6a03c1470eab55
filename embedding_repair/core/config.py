"""The base of every config section, and the sections that several steps share."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _convert_to_text(value: object) -> object:
    """YAML and -S parse a name such as 1 or true as a number or a boolean."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float | Path) else value


Name = Annotated[str, BeforeValidator(_convert_to_text), Field(min_length=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Fraction = Annotated[float, Field(ge=0, le=1)]
OpenFraction = Annotated[float, Field(gt=0, lt=1)]
Warmup = Annotated[float, Field(ge=0, lt=1)]
Epochs = Annotated[float, Field(ge=0, le=1000)]
Count = Annotated[int, Field(ge=0)]
Size = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Schedule = Literal["linear", "cosine", "constant"]
ClassWeights = Literal["balanced", "none"]


class ConfigSection(BaseModel):
    """One section of params.yaml, which describes every key."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class DataConfig(ConfigSection):
    train: Name | Annotated[list[Name], Field(min_length=1)] | None = None
    test: Name | None = None
    texts: Name | None = None
    labels: Annotated[list[Name], Field(min_length=2)] | None = None
    text_column: Name | None = None
    pair_column: Name | None = None
    label_column: Name | None = None
    id_column: Name | None = None
    encoding: Name = "utf-8"
    template: Name | None = None
    targets: Annotated[list[Name], Field(min_length=1)] | None = None
    choice_columns: Annotated[list[Name], Field(min_length=2, max_length=26)] | None = None
    span_columns: Annotated[list[Name], Field(min_length=1)] | None = None
    unanswerable: bool = False
    max_megabytes: Positive | None = None
    max_rows: Size | None = None
    min_sample_megabytes: Positive = 2.0
    added_token_passages: Count = 24
    sample_seed: Seed = 0

    @property
    def train_files(self) -> list[str]:
        return [self.train] if isinstance(self.train, str) else self.train or []


class RuntimeConfig(ConfigSection):
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    precision: Literal["auto", "fp32", "bf16", "fp16", "int8"] = "auto"
    max_length: Annotated[int, Field(ge=4)] | None = None


class DetectionConfig(ConfigSection):
    automatic: bool = True
    suspects: bool = False
    tokens: list[Name] = []
    ids: list[Count] = []
    ignore: list[Name] = []
    typical_norm: Positive | None = None
    min_norm: Annotated[float, Field(ge=0, lt=1)] = 0.01
    max_norm: Annotated[float, Field(gt=1)] = 5.0
    min_copies: Annotated[int, Field(ge=2)] = 3
    zero_share: Annotated[float, Field(gt=0, le=1)] = 0.05


class DonorConfig(ConfigSection):
    source: Name | None = None
    revision: Name | None = None
    alphas: Annotated[list[Positive], Field(min_length=1)] = [0.01, 0.1, 1.0, 10.0, 100.0]
    min_explained_variance: Fraction = 0.9


class SpellingConfig(ConfigSection):
    enabled: bool = True
    method: Literal["ridge", "mean", "substrings"] = "ridge"
    max_ngram: Annotated[int, Field(ge=1, le=12)] = 7
    alpha: Positive = 4.0
    id_bins: list[Size] = [50, 250, 1000]
    spread: Annotated[float, Field(gt=0, le=10)] = 1.3
    paired_alpha: Positive = 1.0
    reserved_noise: NonNegative = 0.7
    relatives: Annotated[int, Field(ge=0, le=64)] = 16
    relatives_hidden_size: Size = 48
    relatives_steps: Count = 300
    relatives_batch_size: Size = 256
    relatives_lr: Positive = 0.01
    relatives_weight_decay: NonNegative = 0.05
    seed: Seed = 0

    @property
    def is_ridge(self) -> bool:
        return self.enabled and self.method == "ridge"


class CalibrationConfig(ConfigSection):
    enabled: bool = True
    text_count: Size = 96
    text_length: Size = 40
    iterations: Count = 12
    max_ngram: Annotated[int, Field(ge=1, le=12)] = 3
    alpha: Positive = 3.0
    id_bins: list[Size] = [20, 100, 500, 2500]
    prior_count: Positive = 1.0
    whitening: Fraction = 0.5
    tied_whitening: Fraction = 0.3
    seed: Seed = 0


class FinetuneConfig(ConfigSection):
    layers: Count = 0
    new_head: bool = False
    task: Name | None = None
    target_tokens: bool = False
    lr: Positive = 3e-5
    head_lr: Positive = 3e-4
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    recalibrate: bool = False

    @property
    def is_enabled(self) -> bool:
        return self.new_head or self.layers > 0


class SubmitConfig(ConfigSection):
    source: Literal["final", "folds"] = "final"
    top_k: Size = 1
    probabilities: bool = False
    sample: Name | None = None
