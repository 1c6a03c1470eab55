"""The report: one HTML file that needs no network."""

import warnings
from base64 import b64encode
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from embedding_repair.core.checkpoint.chunks import compute_row_norms
from embedding_repair.core.utils.files import write_atomically
from embedding_repair.pipeline.inputs import RepairInputs
from embedding_repair.report import figures
from embedding_repair.report.data import ReportData
from embedding_repair.report.examples import generate_samples, select_examples
from embedding_repair.report.tokens import build_token_tables
from embedding_repair.steps import STATE_TITLES, STEPS

MAX_TEXTS = 20_000


def write_report(inputs: RepairInputs, report_data: ReportData, path: Path) -> dict[str, bytes]:
    """Returns the figures, as PNG files by name."""
    generations = generate_samples(inputs.model, report_data)
    inputs.model.release_frozen_model()
    damaged, config, task = inputs.model.tables[0].read(), inputs.config.report, inputs.task
    broken = set(inputs.model.damage.input_table.ids.tolist())
    texts = inputs.data.labeled + inputs.data.unlabeled
    fractions = [fmean(token in broken for token in text.ids) for text in texts[:MAX_TEXTS]]
    states = [state for state in report_data.predictions if state not in ("intact", "tfidf")]
    if report_data.verdict.rolled_back_to in states:
        # "After" shows the exported state.
        states = states[: states.index(report_data.verdict.rolled_back_to) + 1]

    plots = {"row_norms": _plot_norms(inputs, report_data, damaged)}
    if fractions:
        plots["blank_shares"] = figures.plot_broken_fractions(fractions)
    if scorer := report_data.scorer:
        plots["scores"] = figures.plot_scores(
            {
                state: (
                    scorer.score(predictions),
                    *scorer.compute_interval(predictions, None, config.resamples, config.seed),
                )
                for state, predictions in report_data.predictions.items()
            },
            task.metric,
        )
        for state in (states[0], states[-1]):
            if (
                counts := task.metric.compute_confusion_matrix(
                    scorer.targets, report_data.predictions[state]
                )
            ) is not None:
                plots[f"confusion_{state}"] = figures.plot_confusion_matrix(
                    counts, task.names, state
                )
    for step, result in report_data.state.results.items():
        if result.losses:
            plots[f"loss_{step}"] = figures.plot_losses(result.losses, step)
    # Class names may be in a script that matplotlib's font lacks.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        images = {name: figures.render_png(figure) for name, figure in plots.items()}

    content: dict[str, Any] = {
        "model": Path(inputs.model.source.name).name,
        "damage": inputs.model.damage.summarize(),
        "steps": [report_data.state.results[step].summarize(step) for step in STEPS],
        "broken_fraction": fmean(fractions) if fractions else None,
        "images": {name: b64encode(image).decode() for name, image in images.items()},
        "cross_validated": "polish" in report_data.predictions,
        "has_right_answers": any(name.startswith("confusion_") for name in images),
        "after": STATE_TITLES[states[-1]] if states else None,
        "verdict": report_data.verdict.summary,
        "generations": generations,
        "examples": select_examples(inputs.model, report_data, states),
        "token_tables": build_token_tables(inputs, report_data.state, damaged),
    }
    templates = Environment(
        loader=PackageLoader("embedding_repair.report", ""),
        autoescape=True,
        undefined=StrictUndefined,
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(
            templates.get_template("report.html").render(content), encoding="utf-8"
        )
    return images


def _plot_norms(inputs: RepairInputs, report_data: ReportData, damaged: torch.Tensor) -> Figure:
    damage, norms = inputs.model.damage.input_table, compute_row_norms(damaged)
    rows = report_data.state.patch.tables.get(damage.table)
    repaired = rows.values.norm(dim=1) if rows else norms[:0]
    groups = norms[damage.intact_ids], norms[damage.ids], repaired
    return figures.plot_row_norms(*(group.numpy() for group in groups))
