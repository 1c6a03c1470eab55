"""transformers' own model on the meta device, and how it would load a set of stored tensors."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.utils.errors import RepairError, UnsupportedModelError, get_first_line
from embedding_repair.core.utils.process_state import isolate_process_state

Shape = tuple[int, ...]


@dataclass(frozen=True)
class LoadingReport:
    """What `from_pretrained` would report. Keys are those of `model`, which is shared.

    `missing` holds parameters alone, since transformers rebuilds buffers. `mismatched` holds the
    actual and the expected shape, and `stored_names` the stored tensor that is loaded into a key.
    """

    model: Any
    missing: set[str]
    mismatched: dict[str, tuple[Shape, Shape]]
    stored_names: dict[str, str]


# Detection, loading and the export of one repair usually need the same report.
_last_report: dict[tuple[str, frozenset[tuple[str, Shape]]], LoadingReport] = {}


def load_pretrained_config(source: ModelSource, directory: Path) -> Any:
    from transformers import CONFIG_MAPPING, AutoConfig

    if (model_type := source.config.get("model_type")) not in CONFIG_MAPPING:
        raise UnsupportedModelError(
            f"The architecture of {source.name}, {model_type!r}, is not built into "
            "transformers, and custom code is never run."
        )
    with _isolate_offline():
        return AutoConfig.from_pretrained(directory, trust_remote_code=False)


def find_model_class(source: ModelSource) -> Any:
    """Return the class in `architectures`, or None if transformers has none for this config."""
    import transformers

    if (model_type := source.config.get("model_type", "")) not in transformers.CONFIG_MAPPING:
        return None
    with _isolate_offline():
        model_class = getattr(transformers, source.head_class, None)
    # The placeholder of a class whose optional backend is not installed has no attributes.
    is_model = isinstance(model_class, type) and issubclass(model_class, torch.nn.Module)
    config_class = getattr(model_class, "config_class", None) if is_model else None
    return model_class if config_class is transformers.CONFIG_MAPPING[model_type] else None


def has_custom_code(source: ModelSource) -> bool:
    """Return whether the weights may be meant for a class that is not part of transformers."""
    from transformers import CONFIG_MAPPING

    config = source.config
    if config.get("auto_map") or config.get("model_type") not in CONFIG_MAPPING:
        return True
    return bool(source.head_class) and find_model_class(source) is None


def build_meta_model(source: ModelSource, model_class: Any = None) -> Any:
    """Build `model_class`, which may be an auto class, or by default the base model."""
    from transformers import AutoModel, AutoModelForSeq2SeqLM
    from transformers.initialization import no_init_weights

    try:
        config = source.load_config()
        # The attention implementation in the config may not be installed.
        config._attn_implementation = "eager"
        if model_class is None:
            is_mapped = type(config) in AutoModel._model_mapping
            model_class = AutoModel if is_mapped else AutoModelForSeq2SeqLM
        with _isolate_offline(), torch.device("meta"), no_init_weights():
            if hasattr(model_class, "from_config"):
                return model_class.from_config(config, trust_remote_code=False)
            return model_class(config)
    except RepairError:
        raise
    except Exception as error:  # Each architecture raises a different exception.
        # With custom code or an optional backend, such as timm, the model may still load.
        is_unsupported = (
            isinstance(error, ImportError) or has_custom_code(source) or not source.head_class
        )
        raise (UnsupportedModelError if is_unsupported else RepairError)(
            f"transformers cannot build {source.name} from its config.json: {get_first_line(error)}"
        ) from error


def simulate_loading(source: ModelSource, shapes: Mapping[str, Shape]) -> LoadingReport:
    """Run transformers' loader on meta tensors of these `shapes`. No weights are read."""
    key = repr(source.config), frozenset(shapes.items())
    report = _last_report.get(key) or _run_loader(source, shapes)
    _last_report.clear()
    _last_report[key] = report
    return report


def _run_loader(source: ModelSource, shapes: Mapping[str, Shape]) -> LoadingReport:
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.modeling_utils import LoadStateDictConfig

    model = build_meta_model(source, find_model_class(source))
    transforms: list[Any] = get_model_conversion_mapping(model)
    expected = model.state_dict()
    parameters = dict(model.named_parameters(remove_duplicate=False))
    state_dict = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    options = LoadStateDictConfig(device_map={"": "meta"}, weight_mapping=transforms)
    with _isolate_offline():
        info, _ = loading.convert_and_load_state_dict_in_model(model, state_dict, options)
        model.tie_weights(missing_keys=info.missing_keys, recompute_mapping=False)
        model._adjust_missing_and_unexpected_keys(info)

    renamings = [
        transform for transform in transforms if isinstance(transform, loading.WeightRenaming)
    ]
    converters = [
        transform for transform in transforms if isinstance(transform, loading.WeightConverter)
    ]
    stored_names, prefix = {}, model.base_model_prefix
    for name in shapes:
        key, _ = loading.rename_source_key(name, renamings, converters, prefix, expected)
        stored_names[key if key in expected else name] = name
    mismatched = {key: (tuple(actual), tuple(shape)) for key, actual, shape in info.mismatched_keys}
    return LoadingReport(model, info.missing_keys & parameters.keys(), mismatched, stored_names)


@contextmanager
def _isolate_offline() -> Iterator[None]:
    """Some architectures, such as GPT-Neo, fetch kernels from the Hub on import or construction."""
    from huggingface_hub import constants

    was_offline, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        with isolate_process_state():
            yield
    finally:
        constants.HF_HUB_OFFLINE = was_offline
