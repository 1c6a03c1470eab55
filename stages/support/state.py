"""Storing a repair's inputs and its steps' results as stage outputs, and loading them."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import numpy as np
from filelock import FileLock
from safetensors.torch import load_file, save

from embedding_repair import pipeline
from embedding_repair.config import RepairConfig
from embedding_repair.core.checkpoint.damage import Damage
from embedding_repair.core.checkpoint.patch import Patch
from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.examples import Example
from embedding_repair.core.runtime.hardware import choose_device
from embedding_repair.core.split import Split
from embedding_repair.core.state import RepairState, StepResult
from embedding_repair.core.step import UNREPAIRED
from embedding_repair.core.training.resuming import TrainingSnapshot
from embedding_repair.core.utils.files import digest_files, read_json, write_atomically, write_json
from embedding_repair.pipeline.inputs import RepairInputs
from embedding_repair.steps import PRIORS
from embedding_repair.tasks import restore_task
from stages.support import workspace as ws
from stages.support.sources import open_registered_source

UPSTREAM_KEY = "upstream_digest"


def save_inputs(inputs: RepairInputs) -> None:
    data = inputs.data
    write_json(ws.DAMAGE, inputs.model.damage.to_json())
    fields = data.labeled, data.unlabeled, data.test_count, data.is_self_supervised
    write_json(ws.EXAMPLES, [*fields, data.encoding_task.to_json()], indent=None)


def load_inputs(config: RepairConfig) -> RepairInputs:
    """Return the inputs without labels."""
    *parts, test_count, is_self_supervised, stored_task = read_json(ws.EXAMPLES)
    labeled, unlabeled = ([Example(*fields) for fields in part] for part in parts)
    data = Split(labeled, unlabeled, test_count, is_self_supervised, restore_task(stored_task))
    source, damage = (
        open_registered_source(read_json(ws.MODEL)),
        Damage.from_json(read_json(ws.DAMAGE)),
    )
    return RepairInputs.from_split(source, damage, data, config, load_donor())


def load_donor() -> ModelSource | None:
    identity = read_json(ws.DONOR)
    return open_registered_source(identity) if identity else None


def add_labels(inputs: RepairInputs, fold: int | None = None) -> RepairInputs:
    """Return `inputs` with every label except those of `fold`."""
    folds = [] if fold is None else read_json(ws.FOLDS)
    held_out = [index for index, value in enumerate(folds) if value == fold]
    return inputs.with_labels(ws.read_task(), read_json(ws.TARGETS), read_json(ws.GROUPS), held_out)


def lock_cpu(config: RepairConfig) -> AbstractContextManager[object]:
    """One stage fills every core, so parallel experiments run faster in turn."""
    return FileLock(ws.CPU_LOCK) if choose_device(config.runtime).type == "cpu" else nullcontext()


def run_stage(step: str, config: RepairConfig, fold: int | None = None) -> None:
    inputs = load_inputs(config)
    if step in PRIORS:
        state = load_results(inputs, RepairState(), PRIORS[: PRIORS.index(step)])
    else:
        inputs, state = add_labels(inputs, fold), load_priors(inputs)
        if fold is not None:
            inputs = replace(inputs, data=replace(inputs.data, snapshots=load_snapshots()))
    with lock_cpu(config):
        result = pipeline.run_step(step, inputs, state, logs_skip=True)
    directory, outputs = ws.get_step_directory(step, fold), result.outputs
    result.patch.save(directory / ws.PATCH_NAME, inputs.model.source)
    fields = {key: value for key, value in vars(result).items() if key != "patch"}
    fields |= {"rows": len(result.patch), "outputs": None if outputs is None else outputs.tolist()}
    if step in PRIORS:
        fields[UPSTREAM_KEY] = _digest_upstream_outputs(step)
    write_json(directory / ws.RESULT_NAME, fields, indent=None)


def _digest_upstream_outputs(step: str) -> str:
    """A stage that depends on `step` alone then reruns if any earlier output changes."""
    if index := PRIORS.index(step):
        directory = ws.get_step_directory(PRIORS[index - 1])
        return digest_files([directory / ws.PATCH_NAME, directory / ws.RESULT_NAME])
    setup_files = ws.MODEL, ws.DONOR, ws.LIBRARIES, ws.PRIOR_TASK_CODE
    return digest_files([*setup_files, ws.DAMAGE, ws.EXAMPLES])


def save_snapshots(snapshots: list[TrainingSnapshot]) -> None:
    write_json(ws.SNAPSHOTS, [[item.indices, item.losses] for item in snapshots], indent=None)
    for index, snapshot in enumerate(snapshots):
        with write_atomically(ws.get_snapshot_path(index)) as temporary_path:
            temporary_path.write_bytes(save(snapshot.optimizer_state))


def load_snapshots() -> list[TrainingSnapshot]:
    return [
        TrainingSnapshot(indices, losses, load_file(ws.get_snapshot_path(index)))
        for index, (indices, losses) in enumerate(read_json(ws.SNAPSHOTS))
    ]


def load_priors(inputs: RepairInputs) -> RepairState:
    """Return the state before the polish."""
    outputs = read_json(ws.BASELINES).get(UNREPAIRED)
    state = RepairState({UNREPAIRED: StepResult(outputs=outputs and np.array(outputs))})
    return load_results(inputs, state, PRIORS)


def load_results(
    inputs: RepairInputs, state: RepairState, steps: Iterable[str], fold: int | None = None
) -> RepairState:
    """Return `state` with the stored results of `steps`."""
    results = dict(state.results)
    for step in steps:
        fields = {
            key: value
            for key, value in ws.read_result(step, fold).items()
            if key not in ("rows", UPSTREAM_KEY)
        }
        fields["outputs"] = fields["outputs"] and np.array(fields["outputs"])
        patch = Patch.load(ws.get_step_directory(step, fold) / ws.PATCH_NAME, inputs.model.source)
        results[step] = StepResult(patch, **fields)
    return RepairState(results)
