"""Check the settings and inputs, and store what later stages depend on. It always runs."""

import json
import shutil
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

from embedding_repair.config import DemoConfig, RepairConfig
from embedding_repair.core.checkpoint.directory import DirectorySource, open_donor, open_source
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.core.utils.files import digest_file, write_atomically, write_json
from embedding_repair.core.utils.log import logger
from embedding_repair.data.dataset import check_fold_sizes, load_dataset
from embedding_repair.evaluation.folds import assign_folds
from embedding_repair.tasks import detect_task
from stages.demo import build_demo_dataset
from stages.support import workspace as ws
from stages.support.members import fetch_member
from stages.support.sources import cache_fingerprint, register_source
from stages.support.task_code import digest_task_code

# Another version of any of these may give other results, and so reruns the stages.
LIBRARIES = (
    *("numpy", "safetensors", "scikit-learn", "scipy", "sentencepiece"),
    *("tokenizers", "torch", "transformers"),
)


def main(config: RepairConfig) -> None:
    changes = config.get_changes()
    shown = ", ".join(
        f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in changes.items()
    )
    logger.info(f"Settings that differ from the defaults: {shown or 'none'}")
    given = [key for key in changes if key.startswith(("model.", "data."))]
    needed = ["data.train", "data.test"]
    if config.data.texts and not config.data.train:
        needed = []
    missing = [key for key in ("model.source", *needed) if key not in changes]
    if given and missing:
        raise RepairError(
            f"{given[0]} is set, so {' and '.join(missing)} must be set too. "
            "`python3 start.py use demo` goes back to the demo."
        )

    if sample := _resolve_file(config.submit.sample):
        config = config.with_settings({"submit.sample": sample})
    truth = None
    if config.model.source:
        _resolve_input(config.model.source)
        train = [file for file in map(_resolve_file, config.data.train_files) if file]
        test, texts = _resolve_file(config.data.test), _resolve_file(config.data.texts)
        source = open_source(config.model.source, config.model.revision, ws.ROOT)
        dataset = load_dataset(source, train or None, test, config, texts)
        if not dataset.targets:
            raise RepairError(
                f"{source.name} is neither a language model nor an embedder, so the pipeline "
                "needs data.train to score it. `embedding-repair run` repairs it from texts alone."
            )
        if dataset.task.objective and config.ensemble.experiments:
            raise RepairError(
                "ensemble.experiments needs answers to blend, so it needs data.train."
            )
    else:
        intact = cache_fingerprint(open_source(config.demo.model, config.demo.revision, ws.ROOT))
        # Experiments that start together build the demo once.
        with FileLock(ws.LOCAL / "demo.lock"):
            dataset, test_labels = build_demo_dataset(intact, config, ws.DEMO)
            source = _create_damaged_copy(intact, config.demo)
        truth = {"intact": register_source(intact), "test_labels": test_labels}
    check_fold_sizes(
        " and ".join(config.data.train_files) or config.data.texts or "The demo", dataset, config
    )
    if config.donor.source:
        _resolve_input(config.donor.source)
    donor = open_donor(config.donor, ws.ROOT)
    members = {name: fetch_member(name) for name in config.ensemble.experiments}
    logger.info(dataset.summarize())

    others = [
        name for name in source.model_files if source.directory / name not in source.weight_files
    ]
    outputs = {
        ws.MODEL: register_source(source),
        ws.DONOR: donor and register_source(donor),
        ws.MODEL_FILES: {name: digest_file(source.directory / name) for name in others},
        ws.LIBRARIES: {name: version(name) for name in LIBRARIES},
        ws.TRAIN_TEXTS: dataset.train_texts,
        ws.TEST_TEXTS: dataset.test_texts,
        ws.PLAIN_TEXTS: dataset.plain_texts,
        ws.READING: {
            "is_self_supervised": dataset.texts.is_self_supervised,
            "encoding_task": dataset.texts.encoding_task,
        },
        ws.TASK: dataset.task.to_json(),
        ws.PRIOR_TASK_CODE: digest_task_code(detect_task(source), dataset.task.encoding_task),
        ws.TASK_CODE: digest_task_code(dataset.task),
        ws.TARGETS: dataset.targets,
        ws.GROUPS: dataset.groups,
        ws.SLICES: dataset.slices,
        ws.FOLDS: assign_folds(dataset.groups, dataset.strata, config.cv),
        ws.IDS: {
            "test": dataset.test_ids,
            "digests": dataset.digest_ids(),
            "sample_header": dataset.sample_header,
        },
        ws.MEMBERS: members,
        ws.DEMO_TRUTH: truth,
    }
    for path, content in outputs.items():
        write_json(path, content)
    # DVC leaves the outputs of folds that are no longer listed.
    for directory in ws.get_step_directory("polish", 0).parent.glob("*"):
        if directory.name.isdecimal() and int(directory.name) not in config.cv.folds:
            shutil.rmtree(directory)


def _create_damaged_copy(intact: DirectorySource, demo: DemoConfig) -> DirectorySource:
    model = intact.fingerprint[:12] + intact.setup_fingerprint[:6]
    directory = ws.DEMO / f"{model}-{demo.damage}-{demo.seed}-{demo.break_special}"
    if not directory.is_dir():
        from embedding_repair.export.simulate import write_damaged_model

        logger.info(f"Zeroing {demo.damage:.0%} of the rows in a copy of {intact.name}")
        with write_atomically(directory) as temporary_path:
            write_damaged_model(
                intact,
                temporary_path,
                fraction=demo.damage,
                seed=demo.seed,
                break_special=demo.break_special,
            )
    return DirectorySource(intact.name, directory)


def _resolve_file(setting: str | None) -> Path | None:
    if (path := _resolve_input(setting) if setting else None) and not path.exists():
        raise RepairError(f"{path} does not exist. data/README.md says what goes there.")
    return path


def _resolve_input(setting: str) -> Path:
    path = ws.ROOT / Path(setting).expanduser()
    for outputs in (ws.ARTIFACTS, ws.METRICS):
        if path.resolve().is_relative_to(ws.ROOT / outputs):
            raise RepairError(
                f"{setting} is in {outputs}/, which DVC overwrites. Copy it to data/."
            )
    return path
