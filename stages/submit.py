"""Predict the test texts. The demo knows their true classes, and scores the result."""

import numpy as np

from embedding_repair.config import RepairConfig
from embedding_repair.core.metrics import DIGITS, Scorer
from embedding_repair.core.utils.files import read_json, write_json
from embedding_repair.core.utils.log import logger
from embedding_repair.data.predictions import write_predictions
from embedding_repair.evaluation.probe import predict_test_outputs
from embedding_repair.steps import POLISH
from stages.support import workspace as ws
from stages.support.state import add_labels, load_inputs, load_results, lock_cpu
from stages.support.validation import load_validated_state


def main(config: RepairConfig) -> None:
    inputs, task, folds, ids = (
        load_inputs(config),
        ws.read_task(),
        read_json(ws.FOLDS),
        read_json(ws.IDS),
    )
    if not inputs.data.test:
        # DVC needs every output, also from a language model, which has nothing to answer.
        ws.SUBMISSION.write_text("")
        write_json(ws.LOGITS, None)
        write_json(ws.SUBMISSION_SCORE, {})
        return
    labeled_inputs = add_labels(inputs)
    state, verdict = load_validated_state(labeled_inputs)
    fitted, held_out = [(labeled_inputs, state.patch)], read_json(ws.OUT_OF_FOLD)
    if verdict.rolled_back_to:
        held_out = np.asarray(state.results[verdict.rolled_back_to].outputs).tolist()
    elif config.submit.source == "folds":
        fitted = [
            (add_labels(inputs, fold), load_results(inputs, state, [POLISH], fold).patch)
            for fold in sorted(set(folds))
        ]
    with lock_cpu(config):
        outputs = predict_test_outputs(fitted)
    chunk = ids["test"], read_json(ws.TEST_TEXTS), outputs
    write_predictions(ws.SUBMISSION, task, [chunk], config.submit, ids["sample_header"])
    logger.info(f"Wrote {len(outputs):,} predictions to {ws.SUBMISSION}")
    rows = {**ids["digests"], "labels": read_json(ws.TARGETS), "folds": folds}
    tables = {"out_of_fold": held_out, "test": outputs.tolist()}
    write_json(
        ws.LOGITS, task.identity | rows | tables | {"format_version": ws.LOGITS_FORMAT_VERSION}
    )

    scores = {}
    if truth := read_json(ws.DEMO_TRUTH):
        score = Scorer(task, truth["test_labels"]).score(task.decoder.decode_predictions(outputs))
        scores[f"submission_{task.metric.key}"] = round(score, DIGITS)
    write_json(ws.SUBMISSION_SCORE, scores)
