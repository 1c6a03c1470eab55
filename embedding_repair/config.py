"""Every setting, with its default and its allowed values."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from functools import reduce
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError, field_validator

from embedding_repair.core.config import (
    CalibrationConfig,
    ClassWeights,
    ConfigSection,
    DataConfig,
    DetectionConfig,
    DonorConfig,
    FinetuneConfig,
    Fraction,
    Name,
    Positive,
    RuntimeConfig,
    Seed,
    SpellingConfig,
    SubmitConfig,
)
from embedding_repair.core.utils.errors import RepairError, get_first_line
from embedding_repair.steps import POLISH
from embedding_repair.steps.context.config import ContextConfig
from embedding_repair.steps.distillation.config import DistillationConfig
from embedding_repair.steps.polish.config import LanguageConfig, PolishConfig, PolishSections
from embedding_repair.steps.special_tokens.config import SpecialTokenConfig


class ModelConfig(ConfigSection):
    source: Name | None = None
    revision: Name | None = None


class DemoConfig(ConfigSection):
    model: Name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    revision: Name | None = "714eb0fa89d2f80546fda750413ed43d93601a13"
    damage: Fraction = 0.4
    break_special: bool = True
    train_size: Annotated[int, Field(ge=10)] = 2000
    seed: Seed = 23


class CvConfig(ConfigSection):
    folds: list[int] = [0, 1, 2, 3, 4]
    seed: Seed = 0
    group_column: Name | None = None
    stratify_column: Name | None = None

    @field_validator("folds")
    @classmethod
    def _check_fold_numbers(cls, folds: list[int]) -> list[int]:
        if len(folds) < 2 or folds != list(range(len(folds))):
            raise ValueError("should number two or more folds from 0, as in [0,1,2]")
        return folds


class ProbeConfig(ConfigSection):
    method: Literal["none", "ridge", "svr"] = "none"
    weight: Fraction = 0.5
    penalty: Positive = 1.0


class EnsembleConfig(ConfigSection):
    experiments: list[Name] = []
    method: Literal["weighted", "mean", "stacked"] = "weighted"
    penalty: Positive = 50.0
    class_weights: ClassWeights = "balanced"


class ReportConfig(ConfigSection):
    resamples: Annotated[int, Field(ge=100, le=100_000)] = 2000
    seed: Seed = 0


class RepairConfig(ConfigSection):
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    demo: DemoConfig = DemoConfig()
    cv: CvConfig = CvConfig()
    runtime: RuntimeConfig = RuntimeConfig()
    detect: DetectionConfig = DetectionConfig()
    donor: DonorConfig = DonorConfig()
    spell_prior: SpellingConfig = SpellingConfig()
    structure_prior: SpecialTokenConfig = SpecialTokenConfig()
    output_prior: CalibrationConfig = CalibrationConfig()
    pieces_prior: DistillationConfig = DistillationConfig()
    context_prior: ContextConfig = ContextConfig()
    polish: PolishConfig = PolishConfig()
    language: LanguageConfig = LanguageConfig()
    finetune: FinetuneConfig = FinetuneConfig()
    probe: ProbeConfig = ProbeConfig()
    submit: SubmitConfig = SubmitConfig()
    ensemble: EnsembleConfig = EnsembleConfig()
    report: ReportConfig = ReportConfig()

    def get_step_config(self, step: str) -> Any:
        if step == POLISH:
            return PolishSections(self.polish, self.language, self.finetune)
        return getattr(self, step)

    def flatten(self) -> dict[str, Any]:
        sections = self.model_dump().items()
        return {f"{name}.{key}": value for name, keys in sections for key, value in keys.items()}

    def get_changes(self) -> dict[str, Any]:
        """The settings that differ from their defaults."""
        defaults = RepairConfig().flatten()
        return {key: value for key, value in self.flatten().items() if value != defaults[key]}

    def with_settings(self, settings: Mapping[str, object]) -> "RepairConfig":
        """A copy with dotted keys such as `polish.epochs` replaced."""
        tree = self.model_dump()
        for dotted, value in settings.items():
            if dotted not in self.flatten():
                raise RepairError(_describe_unknown_key(dotted))
            section, key = dotted.split(".")
            tree[section][key] = list(value) if isinstance(value, tuple) else value
        return validate_config(tree)


def has_weighted_classes(class_weights: str, recalibrate: bool) -> bool:
    """Whether the final answers favour rare classes, as a fair baseline's then must."""
    return class_weights == "balanced" and not recalibrate


def validate_config(tree: object) -> RepairConfig:
    try:
        config = RepairConfig.model_validate(tree)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"][:2])) or "The settings"
        if problem["type"] == "extra_forbidden":
            raise RepairError(_describe_unknown_key(key)) from error
        rule = reduce(str.removeprefix, ("Input ", "Value error, "), problem["msg"])
        raise RepairError(f"{key}: {rule}, but it is {problem['input']!r}.") from error
    if conflict := next((text for applies, text in _list_conflicts(config) if applies), None):
        raise RepairError(conflict)
    return config


def _list_conflicts(config: RepairConfig) -> list[tuple[object, str]]:
    data, polish, finetune, members = (
        config.data,
        config.polish,
        config.finetune,
        config.ensemble.experiments,
    )
    return [
        (data.template and data.text_column, "Set data.template or data.text_column, not both."),
        (
            data.targets and (data.labels or data.label_column),
            "data.targets takes the place of data.labels and data.label_column. Set those to null.",
        ),
        (
            polish.max_weight and polish.min_weight > polish.max_weight,
            "polish.min_weight is above polish.max_weight.",
        ),
        (finetune.is_enabled and not polish.epochs, "finetune needs polish.epochs above 0."),
        (
            finetune.target_tokens and not finetune.new_head,
            "finetune.target_tokens needs finetune.new_head=true.",
        ),
        (finetune.task and not finetune.new_head, "finetune.task needs finetune.new_head=true."),
        (
            sum(map(bool, (data.targets, data.choice_columns, data.span_columns))) > 1,
            "data.targets, data.choice_columns and data.span_columns ask for different heads.",
        ),
        (
            finetune.recalibrate and not finetune.is_enabled,
            "finetune.recalibrate needs finetune.layers or finetune.new_head.",
        ),
        (
            members and len(set(members)) < max(len(members), 2),
            "ensemble.experiments should name two or more experiments, each once.",
        ),
    ]


def _describe_unknown_key(key: str) -> str:
    close = get_close_matches(key, RepairConfig().flatten(), n=1)
    return f"There is no setting {key}." + (f" Did you mean {close[0]}?" if close else "")


def parse_overrides(overrides: Iterable[str]) -> dict[str, object]:
    """Read `key=value` with the parser behind `dvc exp run -S`."""
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    settings: dict[str, object] = {}
    for text in overrides:
        try:
            override = OverridesParser.create().parse_override(text)
        except HydraException as error:
            raise RepairError(
                f"Cannot read -S {text}: {get_first_line(error)}. Write key=value, with quotes "
                "around a value that holds unusual characters."
            ) from error
        if override.is_sweep_override():
            raise RepairError(f"-S {text} gives several values. Write a list as [a,b].")
        settings[override.key_or_group] = override.value()
    return settings
