"""The Python API. The command line is a thin layer over it.

In every function, `model` is a Hub name, a directory, or a loaded transformers model together with
`tokenizer`, and `settings` takes the dotted keys of params.yaml, as in `{"polish.epochs": 2}`.
Each raises `RepairError` for an invalid model, file, setting or output path.
"""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from embedding_repair.config import DemoConfig, RepairConfig
from embedding_repair.core.checkpoint.damage import Damage
from embedding_repair.core.checkpoint.directory import open_donor
from embedding_repair.core.checkpoint.loaded import Model, Tokenizer, resolve_source
from embedding_repair.core.checkpoint.patch import Patch
from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.core.utils.log import logger
from embedding_repair.core.utils.process_state import isolate_process_state
from embedding_repair.data.dataset import build_input_columns, get_prediction_task, load_dataset
from embedding_repair.data.loading import (
    Labeled,
    Unlabeled,
    check_rows,
    get_source_name,
    load_records,
)
from embedding_repair.data.predictions import check_predictions_file, write_predictions
from embedding_repair.data.records import RecordFile
from embedding_repair.data.submission import match_sample_header, read_sample_header
from embedding_repair.detection import detect_damage
from embedding_repair.evaluation.comparison import compare_models
from embedding_repair.export.destination import build_ownership_check, lock_output_path
from embedding_repair.export.model import export_model
from embedding_repair.export.replacement import list_contents
from embedding_repair.export.simulate import RECORD_NAME, write_damaged_model
from embedding_repair.prediction import stream_outputs
from embedding_repair.recipes import get_recipe_settings
from embedding_repair.result import Repair, lock_result_directory, run_repair

Settings = Mapping[str, object] | None
PIPELINE_ONLY = (
    "model.source",
    "data.train",
    "data.test",
    "data.texts",
    "demo.",
    "cv.",
    "submit.source",
    "ensemble.",
)


@isolate_process_state()
def detect(
    model: Model,
    *,
    donor: str | Path | None = None,
    tokenizer: Tokenizer = None,
    settings: Settings = None,
) -> Damage:
    """Find the broken rows, and change nothing.

    Args:
        donor: A related healthy model, which reveals rows that were replaced.

    Returns:
        The damage, whose `broken` lists each row with its reason.
    """
    source, config = _open_model(model, tokenizer, _add_donor_setting(settings, donor))
    donor_source, requires_head = open_donor(config.donor), not config.finetune.new_head
    return detect_damage(source, config.detect, donor_source, requires_head=requires_head)


@isolate_process_state()
def repair(
    model: Model,
    *,
    train: Labeled | None = None,
    test: Unlabeled | None = None,
    texts: Unlabeled | None = None,
    donor: str | Path | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    recipe: str = "default",
    tokenizer: Tokenizer = None,
    settings: Settings = None,
) -> Repair:
    """Repair a model with whatever texts there are, and save the result if `out` is given.

    In place of a text may stand a pair of texts, or a dict like a row of a JSON file.

    Args:
        train: Labeled texts: a file, a list of files, or (text, label) pairs.
        test: A file or texts, which get predictions.
        texts: A file or texts, which are only trained on.
        donor: A healthy model to take rows from.
        out: The directory to write the model, patch, manifest and report to.
        overwrite: Replace an earlier result at `out`.
        recipe: The published method whose settings `settings` overrides.

    Returns:
        The repair, with its predictions, scores and verdict.
    """
    preset = {
        k: v for k, v in get_recipe_settings(recipe).items() if not k.startswith(PIPELINE_ONLY)
    }
    source, config = _open_model(model, tokenizer, preset | _add_donor_setting(settings, donor))
    files = [
        Path(file).expanduser()
        for file in (
            *(train if isinstance(train, list | tuple) else [train]),
            test,
            texts,
            config.submit.sample,
        )
        if isinstance(file, str | Path)
    ]
    donor_source = open_donor(config.donor)
    inputs = [*source.input_paths, *files, *(donor_source.input_paths if donor_source else [])]
    dataset = load_dataset(source, train, test, config, texts)
    if test is not None and not (dataset.test_texts and dataset.task.names):
        logger.info("No submission: the model has no head that answers for a text.")
    output_context = (
        lock_result_directory(source, out, inputs, overwrite=overwrite) if out else nullcontext()
    )
    with output_context as temporary_path:
        return run_repair(source, donor_source, dataset, config, inputs, temporary_path)


@isolate_process_state()
def predict(
    model: Model, texts: Unlabeled, *, tokenizer: Tokenizer = None, settings: Settings = None
) -> list[Any]:
    """Return the prediction, such as a class or tags, for each of `texts`: a file or a list."""
    source, config = _open_model(model, tokenizer, settings)
    task = get_prediction_task(source, config)
    records = load_records(texts, build_input_columns(task, config.data), writes_ids=False)
    chunks = stream_outputs(source, task, get_source_name(texts, labeled=False), records, config)
    return [
        answer
        for _, inputs, outputs in chunks
        for answer in task.decoder.format_outputs(outputs, inputs)
    ]


@isolate_process_state()
def predict_file(
    model: Model,
    file: str | Path,
    out: str | Path,
    *,
    probabilities: bool = False,
    overwrite: bool = False,
    tokenizer: Tokenizer = None,
    settings: Settings = None,
) -> int:
    """Write a prediction for each row of `file`, in constant memory.

    Args:
        out: The CSV, JSON Lines or Parquet file to create.
        probabilities: Add a column for each class.
        overwrite: Replace earlier predictions at `out`.

    Returns:
        The number of predictions.
    """
    defaults = {"submit.probabilities": probabilities}
    source, config = _open_model(model, tokenizer, {**defaults, **(settings or {})})
    file, out = Path(file).expanduser(), Path(out).expanduser()
    task = get_prediction_task(source, config)
    header, sample = read_sample_header(config), config.submit.sample
    match_sample_header(task, config.submit, header)
    records = RecordFile(file, build_input_columns(task, config.data, header))
    inputs = [*source.input_paths, file, *([Path(sample).expanduser()] if sample else [])]
    check_ownership = partial(check_predictions_file, task, sample_header=header)
    with lock_output_path(out, inputs, check_ownership, overwrite=overwrite) as temporary_path:
        count = check_rows(file, records)
        chunks = stream_outputs(source, task, str(file), records, config)
        write_predictions(temporary_path, task, chunks, config.submit, header)
    return count


@isolate_process_state()
def compare(
    model: Model,
    reference: Model,
    texts: Unlabeled,
    *,
    tokenizer: Tokenizer = None,
    settings: Settings = None,
) -> dict[str, float]:
    """Measure how closely the outputs of `model` follow those of `reference` on `texts`.

    Returns:
        The scores that suit the models' head, such as `agreement` or `perplexity_ratio`, by name.
    """
    (source, config), (reference_source, _) = (
        _open_model(it, None if isinstance(it, str | Path) else tokenizer, settings)
        for it in (model, reference)
    )
    return compare_models(source, reference_source, texts, config)


@isolate_process_state()
def apply_patch(
    model: str | Path, patch: str | Path, out: str | Path, *, settings: Settings = None
) -> None:
    """Rebuild a repaired model in `out`, a new or empty directory, from its source and patch."""
    source, _ = _open_model(model, None, settings)
    patch, out = Path(patch).expanduser(), Path(out).expanduser()
    with lock_output_path(
        out, source.input_paths, _refuse_unless_empty, overwrite=False
    ) as temporary_path:
        export_model(source, Patch.load(patch, source), temporary_path)


@isolate_process_state()
def simulate_damage(
    model: Model,
    out: str | Path,
    *,
    share: float = DemoConfig().damage,
    seed: int = DemoConfig().seed,
    break_special: bool = True,
    tables: str = "input",
    overwrite: bool = False,
    tokenizer: Tokenizer = None,
    settings: Settings = None,
) -> list[int]:
    """Write a copy of the model with a random share of its rows zeroed, and return their ids.

    `tables` is input, output or all.
    """
    source, _ = _open_model(model, tokenizer, settings)
    out, check_ownership = Path(out).expanduser(), build_ownership_check(RECORD_NAME)
    with lock_output_path(
        out, source.input_paths, check_ownership, overwrite=overwrite
    ) as temporary_path:
        return write_damaged_model(
            source,
            temporary_path,
            fraction=share,
            seed=seed,
            break_special=break_special,
            tables=tables,
        )


def _refuse_unless_empty(path: Path) -> str | None:
    is_empty = path.is_dir() and not list_contents(path)
    return None if is_empty else "applying a patch never replaces anything"


def _add_donor_setting(settings: Settings, donor: str | Path | None) -> dict[str, object]:
    return {**(settings or {}), **({} if donor is None else {"donor.source": donor})}


def _open_model(
    model: Model, tokenizer: Tokenizer, settings: Settings
) -> tuple[ModelSource, RepairConfig]:
    config = RepairConfig().with_settings(settings or {})
    for key in config.get_changes():
        if key.startswith(PIPELINE_ONLY):
            raise RepairError(f"{key} is a setting of the DVC pipeline, and has no effect here.")
    return resolve_source(model, tokenizer, config.model.revision), config
