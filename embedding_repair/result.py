"""A whole repair in one process, without cross-validation."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from embedding_repair import pipeline
from embedding_repair.config import RepairConfig
from embedding_repair.core.checkpoint.damage import BrokenRow
from embedding_repair.core.checkpoint.directory import DirectorySource
from embedding_repair.core.checkpoint.patch import Patch
from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.examples import Array
from embedding_repair.core.metrics import Scorer
from embedding_repair.core.split import SHOWN_EXAMPLE_COUNT
from embedding_repair.core.step import UNREPAIRED
from embedding_repair.core.utils.errors import UnsupportedModelError
from embedding_repair.core.utils.files import annotate_disk_errors
from embedding_repair.core.utils.log import logger
from embedding_repair.core.utils.process_state import isolate_process_state
from embedding_repair.data.dataset import Dataset
from embedding_repair.data.predictions import write_predictions
from embedding_repair.evaluation.probe import predict_test_outputs
from embedding_repair.export.bundle import MANIFEST, REPORT, SUBMISSION, write_bundle
from embedding_repair.export.destination import (
    build_ownership_check,
    check_disk_space,
    lock_output_path,
)
from embedding_repair.export.model import export_model
from embedding_repair.pipeline.inputs import RepairInputs
from embedding_repair.report.data import ReportData
from embedding_repair.steps import POLISH, PRIORS, STEPS
from embedding_repair.validation.holdout import polish_with_holdout
from embedding_repair.validation.selection import validate_repair
from embedding_repair.validation.verdict import Verdict, apply_verdict

STATES = {UNREPAIRED: "before repair", "label_free": "after the steps that use no labels"}


@dataclass(frozen=True, repr=False)
class Repair:
    """A finished repair. Nothing is on disk until `save`.

    Attributes:
        verdict: What validation measured, and which state of the repair is exported.
        scores: The task's metric on the scored texts, `unrepaired` and `label_free`.
    """

    _inputs: RepairInputs
    _report_data: ReportData
    _input_paths: Sequence[Path]
    _dataset: Dataset
    _outputs: Array | None
    verdict: Verdict
    scores: dict[str, float]

    @property
    def predictions(self) -> list[Any]:
        """The model's answer for each test text."""
        inputs = self._dataset.test_texts
        return (
            []
            if self._outputs is None
            else self._inputs.task.decoder.format_outputs(self._outputs, inputs)
        )

    @property
    def broken(self) -> list[BrokenRow]:
        return self._inputs.model.damage.broken

    @property
    def patch(self) -> Patch:
        return self._report_data.state.patch

    @property
    def rows_by_step(self) -> dict[str, int]:
        return {step: len(self._report_data.state.results[step].patch) for step in STEPS}

    @isolate_process_state()
    def save(self, out: str | Path, *, overwrite: bool = False) -> None:
        """Write the model, patch, manifest, report and any submission, all or nothing."""
        with lock_result_directory(
            self._inputs.model.source, out, self._input_paths, overwrite=overwrite
        ) as temporary_path:
            self._write(temporary_path)

    @isolate_process_state()
    def load_model(self) -> Any:
        """The repaired model, as a new transformers object, just as `save` writes it."""
        import transformers

        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            written = DirectorySource("The repaired model", Path(scratch, "model"))
            with annotate_disk_errors(written.directory):
                export_model(self._inputs.model.source, self.patch, written.directory)
            name = (written.config.get("architectures") or ["AutoModel"])[0]
            loader = getattr(transformers, name, transformers.AutoModel)
            return loader.from_pretrained(
                written.directory, dtype="auto", trust_remote_code=False, use_kernels=False
            )

    def _write(self, directory: Path) -> None:
        from embedding_repair.report.page import write_report

        inputs = self._inputs
        write_report(inputs, self._report_data, directory / REPORT)
        if self._outputs is not None:
            chunk = self._dataset.test_ids, self._dataset.test_texts, self._outputs
            header = self._dataset.sample_header
            write_predictions(
                directory / SUBMISSION, inputs.task, [chunk], inputs.config.submit, header
            )
        write_bundle(inputs, self._report_data.state, directory, asdict(self.verdict))


@contextmanager
def lock_result_directory(
    source: ModelSource, out: str | Path, input_paths: Sequence[Path], *, overwrite: bool
) -> Iterator[Path]:
    with lock_output_path(
        Path(out).expanduser(), input_paths, build_ownership_check(MANIFEST), overwrite=overwrite
    ) as temporary_path:
        check_disk_space(source, temporary_path.parent)
        yield temporary_path


# Also turns gradients on, whatever mode the caller is in.
@torch.inference_mode(False)
def run_repair(
    source: ModelSource,
    donor: ModelSource | None,
    dataset: Dataset,
    config: RepairConfig,
    input_paths: Sequence[Path],
    directory: Path | None,
) -> Repair:
    texts, task = dataset.texts, dataset.task
    if texts.train or texts.test or texts.plain:
        logger.info(dataset.summarize())
    inputs = RepairInputs.from_texts(source, texts, config, donor)
    inputs = _drop_unusable_texts(inputs.with_labels(task, dataset.targets, dataset.groups))
    state = pipeline.run_steps(inputs, pipeline.create_initial_state(inputs), PRIORS)

    by_state = state.outputs if task.has_trained_head else {}
    predictions = {name: task.decoder.decode_predictions(rows) for name, rows in by_state.items()}
    scorer, scores = Scorer(task, dataset.targets) if dataset.targets and predictions else None, {}
    if scorer:
        first, *later = map(scorer.score, predictions.values())
        scores = {UNREPAIRED: first} | ({"label_free": later[-1]} if later else {})
    for name, score in () if texts.is_self_supervised else scores.items():
        logger.info(f"The {task.metric.title} on the labelled texts {STATES[name]}: {score:.3f}")
    polish, held_out = polish_with_holdout(inputs, state)
    state = state.update(POLISH, polish)
    verdict = validate_repair(inputs, state, held_out)
    if inputs.model.damage.broken or polish.patch:
        logger.info(verdict.summary)
    state = apply_verdict(inputs.model, state, verdict)

    has_predictions = inputs.data.test and task.names
    outputs = predict_test_outputs([(inputs, state.patch)]) if has_predictions else None
    shown_texts = [*texts.train, *texts.test, *texts.plain[:SHOWN_EXAMPLE_COUNT]]
    report_data = ReportData(shown_texts, scorer, predictions, state, verdict)
    result = Repair(inputs, report_data, input_paths, dataset, outputs, verdict, scores)
    if directory:
        result._write(directory)
    inputs.model.release_frozen_model()
    return result


def _drop_unusable_texts(inputs: RepairInputs) -> RepairInputs:
    """A model that cannot be run is still repaired from its spelling."""
    if inputs.data.is_self_supervised and not inputs.data.test:
        try:
            inputs.model.load_frozen_model()
        except UnsupportedModelError as error:
            logger.info(f"The texts are not used. {error}")
            return replace(inputs, data=replace(inputs.data, labeled=[], unlabeled=[]))
    return inputs
