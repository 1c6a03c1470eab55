"""The results table, as Markdown."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import Any

import numpy as np

from embedding_repair.config import RepairConfig, ReportConfig, has_weighted_classes
from embedding_repair.recipes import RECIPES
from embedding_repair.steps import PREDICTION_SECTIONS, PRIORS, STATE_TITLES, STEPS
from stages.tracking.experiment import Experiment

HEADER = """# Results

Generated from MLflow by the `report` stage. A score is the mean ± standard deviation over the
folds. Each step builds on those above it, and a row names the settings that are not the default.
The lead has a paired 95% bootstrap interval; one that spans 0 may be noise. A row marked
"outside" breaks the Broken BERT rules: it uses a donor, changes more than broken rows, or predicts
with more than the exported model.
"""
OPTIONAL = ("Submission", "Rules")
BASE_NAMES = {"unrepaired": "unrepaired", "tfidf": "TF-IDF"}
REFERENCE = "reference recipe"


@dataclass(frozen=True)
class _Row:
    state: str
    variant: str
    experiment: Experiment

    @property
    def predictions(self) -> list[Any]:
        return self.experiment.guesses[self.state]


def format_results_table(experiments: Sequence[Experiment], config: ReportConfig) -> str:
    """One section for each model, data set and split, the latest first."""
    groups: dict[str, list[Experiment]] = {}
    for experiment in experiments:
        key = json.dumps(experiment.fingerprints, sort_keys=True)
        groups[key] = [*groups.pop(key, []), experiment]
    return "\n".join(
        [HEADER, *(_format_section(group, config) for group in reversed(groups.values()))]
    )


def _format_section(experiments: list[Experiment], config: ReportConfig) -> str:
    first, rows = experiments[0], _list_rows(experiments)
    references = [row for row in rows if (row.state, row.variant) == ("polish", REFERENCE)]
    base = references[-1] if references else rows[0]
    cells = [_format_cells(row, base, _list_output_scores(experiments), config) for row in rows]
    columns = [name for name in cells[0] if name not in OPTIONAL or any(it[name] for it in cells)]
    lines = [
        f"## {_escape(first.model)} on {_escape(first.data)}",
        "",
        f"{len(first.labels):,} scored texts in {max(first.folds) + 1} folds. Fingerprints: "
        + ", ".join(f"{kind} {value[:8]}" for kind, value in first.fingerprints.items())
        + ".",
        "",
        _format_line(columns),
        _format_line(["---"] * len(columns)),
        *(_format_line([row.get(name, "") for name in columns]) for row in cells),
    ]
    return "\n".join(lines) + "\n"


def _list_output_scores(experiments: list[Experiment]) -> dict[str, tuple[str, int]]:
    """By title, the key and the top k of those that suit any experiment's output."""
    scores = {}
    for experiment in (it for it in experiments if it.logits):
        settings = experiment.settings
        if (top_k := settings.get("submit.top_k", 1)) > 1:
            scores[f"MAP@{top_k}"] = f"map_at_{top_k}", top_k
        if (
            settings.get("submit.probabilities")
            or "log_loss" in experiment.task.metric.default_output_scores
        ):
            scores["Log loss"] = "log_loss", 1
    return dict(sorted(scores.items()))


def _format_cells(
    row: _Row, base: _Row, others: dict[str, tuple[str, int]], config: ReportConfig
) -> dict[str, str]:
    experiment, scorer, title = (
        row.experiment,
        row.experiment.scorer,
        row.experiment.task.metric.title,
    )
    scores, logits = scorer.score_folds(row.predictions), experiment.logits.get(row.state)
    low, high = scorer.compute_interval(
        row.predictions, base.predictions, config.resamples, config.seed
    )
    show = experiment.task.metric.format_score
    leads = [
        show(lead, "+")
        for lead in (scorer.compute_gain(row.predictions, base.predictions), low, high)
    ]
    against = (
        base.variant if base.state == "polish" else BASE_NAMES.get(base.state, "the first row")
    )
    submission = experiment.submission_score if row.state == "polish" else None
    return {
        "Repair": STATE_TITLES[row.state] + (f": {row.variant}" if row.variant else ""),
        title[0].upper() + title[1:]: f"{show(fmean(scores))} ± {show(pstdev(scores))}",
        f"Lead over {against}": "" if row is base else "{} ({} to {})".format(*leads),
        **{
            name: f"{scorer.score_outputs(np.array(logits), top_k)[key]:.3f}" if logits else ""
            for name, (key, top_k) in others.items()
        },
        **{
            key.replace("_", " ").capitalize(): f"{score:.3f}"
            for key, score in scorer.score_slices(row.predictions).items()
        },
        "Rows": f"{experiment.rows[row.state]:,}" if row.state in STEPS else "",
        "Submission": "" if submission is None else f"{submission:.3f}",
        "Rules": "outside" if _is_outside_rules(row) else "",
        "Run": _escape(experiment.name) if row.state in ("polish", "ensemble") else "",
    }


def _is_outside_rules(row: _Row) -> bool:
    settings = RepairConfig().flatten() | row.experiment.settings
    goes_further = (
        settings["finetune.new_head"]
        or settings["finetune.layers"]
        or settings["probe.method"] != "none"
        or settings["submit.source"] != "final"
    )
    if settings["donor.source"] and row.state in STEPS:
        return True
    return row.state in ("tfidf", "ensemble") or (row.state == "polish" and bool(goes_further))


def _list_rows(experiments: list[Experiment]) -> list[_Row]:
    """Each distinct state once, and within a step the best last."""
    rows: dict[object, _Row] = {}
    for experiment in experiments:
        for state, predictions in experiment.guesses.items():
            row = _Row(state, _describe_variant(experiment, state), experiment)
            rows.setdefault((state, row.variant, json.dumps(predictions)), row)
    order, scorer = list(STATE_TITLES), experiments[0].scorer
    sign = scorer.task.metric.sign
    return sorted(
        rows.values(),
        key=lambda row: (order.index(row.state), sign * scorer.score(row.predictions)),
    )


def _describe_variant(experiment: Experiment, state: str) -> str:
    """The settings behind this state that differ from the default, or a recipe and the rest."""
    settings, blender = experiment.settings, experiment.task.blender
    if state == "tfidf":
        is_weighted = has_weighted_classes(
            settings["polish.class_weights"], settings["finetune.recalibrate"]
        )
        return blender.describe_weighting(is_balanced=is_weighted)
    if state == "ensemble":
        method, penalty = settings["ensemble.method"], settings["ensemble.penalty"]
        parts = [" + ".join(settings["ensemble.experiments"]), method]
        is_balanced = settings["ensemble.class_weights"] == "balanced"
        if weighting := blender.describe_weighting(is_balanced=is_balanced):
            parts.append(weighting)
        if method == "stacked" and penalty != RepairConfig().ensemble.penalty:
            parts.append(f"penalty {penalty:g}")
        return _escape(", ".join(parts))
    earlier = PRIORS[: PRIORS.index(state) + 1] if state in PRIORS else ()
    sections = PREDICTION_SECTIONS if state == "polish" else ("runtime", "detect", *earlier)

    def list_differences(base: dict[str, Any]) -> list[str]:
        return [
            f"{key}={json.dumps(value, ensure_ascii=False, separators=(',', ':')).strip(chr(34))}"
            for key, value in experiment.settings.items()
            if key.split(".")[0] in sections and value != base.get(key, value)
        ]

    defaults = RepairConfig().flatten()
    # The default comes first and the reference second, so they win ties.
    names = ["default", "reference", *RECIPES]
    name = min(names, key=lambda n: len(list_differences(defaults | RECIPES[n])) + (n != "default"))
    if exact := [
        n for n in names if state == "polish" and not list_differences(defaults | RECIPES[n])
    ]:
        name = exact[0]
    recipe = [] if name == "default" else [f"{name} recipe"]
    return _escape(", ".join(recipe + list_differences(defaults | RECIPES[name])))


def _escape(text: str) -> str:
    """Users' names stay text, whatever Markdown or HTML they resemble."""
    return re.sub(r"([\\`*\[\]<>|&$~]|\b_|_\b)", r"\\\1", " ".join(text.split()))


def _format_line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"
