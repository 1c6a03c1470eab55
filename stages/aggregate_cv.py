"""Score every state of repair on the same folds."""

from statistics import fmean

import numpy as np

from embedding_repair.config import RepairConfig, has_weighted_classes
from embedding_repair.core.examples import Array
from embedding_repair.core.metrics import DIGITS
from embedding_repair.core.types import get_text
from embedding_repair.core.utils.files import read_json, write_json
from embedding_repair.core.utils.log import logger
from embedding_repair.evaluation.linear import merge_fold_outputs, predict_with_tfidf
from embedding_repair.evaluation.probe import blend_fold_with_probe
from embedding_repair.steps import POLISH, PRIORS, STATE_TITLES
from stages.support import workspace as ws
from stages.support.state import add_labels, load_inputs, load_priors, load_results, lock_cpu

CURVE_POINTS = 20


def main(config: RepairConfig) -> None:
    scorer = ws.read_scorer()
    task, targets, folds = scorer.task, scorer.targets, scorer.folds
    results = [ws.read_result("polish", fold) for fold in config.cv.folds]
    parts = [np.array(result["outputs"]) for result in results]
    if config.probe.method != "none":
        parts = _blend_with_probes(parts, config)
    outputs = {"polish": merge_fold_outputs(parts, folds)}
    write_json(ws.OUT_OF_FOLD, outputs["polish"].tolist())

    earlier = {}
    if task.has_trained_head:
        earlier = read_json(ws.BASELINES) | {
            step: ws.read_result(step)["outputs"] for step in PRIORS
        }
    elif task.linear_model:
        # A new head has no unrepaired score to be compared with.
        balanced = has_weighted_classes(config.polish.class_weights, config.finetune.recalibrate)
        texts = [*map(get_text, read_json(ws.TRAIN_TEXTS))]
        outputs["tfidf"] = predict_with_tfidf(
            task.linear_model, texts, targets, folds, is_balanced=balanced
        )
    all_outputs = {state: np.array(values) for state, values in earlier.items() if values} | outputs
    predictions = {
        state: task.decoder.decode_predictions(all_outputs[state])
        for state in STATE_TITLES
        if state in all_outputs
    }
    write_json(ws.PREDICTIONS, predictions)
    write_json(ws.STATE_OUTPUTS, {state: values.tolist() for state, values in outputs.items()})

    scores = {state: scorer.summarize(rows, config.submit.top_k) for state, rows in outputs.items()}
    polish_scores, metric = scores.pop("polish"), task.metric.key
    by_state = {state: round(scorer.score(values), DIGITS) for state, values in predictions.items()}
    summary = {
        **polish_scores,
        "rows_trained": round(fmean(result["rows"] for result in results), 1),
        "steps": {state: score for state, score in by_state.items() if state not in outputs},
        **scores,
    }
    write_json(ws.METRICS / "cv.json", summary)
    mean, spread = (
        task.metric.format_score(polish_scores[metric]),
        task.metric.format_score(polish_scores[f"{metric}_std"]),
    )
    logger.info(f"Cross-validated {task.metric.title}: {mean} ± {spread}")

    by_fold = scorer.score_folds(predictions["polish"])
    plots = {
        "steps": [
            {"step": STATE_TITLES[state], "score": score} for state, score in by_state.items()
        ],
        "folds": [{"fold": fold, "score": round(s, DIGITS)} for fold, s in enumerate(by_fold)],
        "polish_loss": _average_curves([result["losses"] for result in results]),
    }
    for name, points in plots.items():
        write_json(ws.METRICS / "plots" / f"{name}.json", points)


def _blend_with_probes(parts: list[Array], config: RepairConfig) -> list[Array]:
    inputs, blended = load_inputs(config), []
    priors = load_priors(inputs)
    with lock_cpu(config):
        for fold, outputs in enumerate(parts):
            patch = load_results(inputs, priors, [POLISH], fold).patch
            blended.append(blend_fold_with_probe(add_labels(inputs, fold), patch, outputs))
    return blended


def _average_curves(curves: list[list[float]]) -> list[dict[str, float]]:
    """Over the steps that every fold took."""
    steps = min(map(len, curves))
    if not steps:
        return []
    mean = np.mean([curve[:steps] for curve in curves], 0)
    return [
        {"step": int(part[-1]) + 1, "loss": round(float(mean[part].mean()), DIGITS)}
        for part in np.array_split(np.arange(steps), min(CURVE_POINTS, steps))
    ]
