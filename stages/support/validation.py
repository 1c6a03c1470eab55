"""Validating the final fit on the folds' held-out outputs."""

import numpy as np

from embedding_repair.core.state import RepairState
from embedding_repair.core.utils.files import read_json
from embedding_repair.evaluation.linear import merge_fold_outputs
from embedding_repair.pipeline.inputs import RepairInputs
from embedding_repair.steps import POLISH
from embedding_repair.validation.selection import HeldOutOutputs, validate_repair
from embedding_repair.validation.verdict import Verdict, apply_verdict
from stages.support import workspace as ws
from stages.support.state import load_priors, load_results, lock_cpu


def load_validated_state(inputs: RepairInputs) -> tuple[RepairState, Verdict]:
    """Return the state after any rollback, and the verdict. `inputs` has every label."""
    state, folds = load_results(inputs, load_priors(inputs), [POLISH]), read_json(ws.FOLDS)
    by_fold = [np.array(ws.read_result(POLISH, fold)["outputs"]) for fold in sorted(set(folds))]
    held_out = HeldOutOutputs(range(len(folds)), merge_fold_outputs(by_fold, folds))
    with lock_cpu(inputs.config):
        verdict = validate_repair(inputs, state, held_out)
    return apply_verdict(inputs.model, state, verdict), verdict
