"""Combine the outputs of the experiments in `ensemble.experiments`, if there are any."""

from embedding_repair.config import RepairConfig
from embedding_repair.core.metrics import Scorer
from embedding_repair.core.utils.files import read_json, write_json
from embedding_repair.core.utils.log import logger
from embedding_repair.data.predictions import write_predictions
from embedding_repair.evaluation.ensemble import combine_members
from embedding_repair.tasks import restore_task
from stages.support import workspace as ws


def main(config: RepairConfig) -> None:
    if not (members := read_json(ws.MEMBERS)):
        write_json(ws.ENSEMBLE_OUT_OF_FOLD, None)
        write_json(ws.ENSEMBLE_SCORE, {})
        return
    own, ids = read_json(ws.LOGITS), read_json(ws.IDS)
    task, (held_out, test) = restore_task(own), combine_members(members, own, config.ensemble)
    scores = Scorer(task, own["labels"], own["folds"], read_json(ws.SLICES)).summarize(
        held_out, config.submit.top_k
    )
    write_json(ws.ENSEMBLE_OUT_OF_FOLD, held_out.tolist())
    write_json(ws.ENSEMBLE_SCORE, scores)
    chunk = ids["test"], read_json(ws.TEST_TEXTS), test
    write_predictions(ws.ENSEMBLE_SUBMISSION, task, [chunk], config.submit, ids["sample_header"])
    title, score = task.metric.title, scores[task.metric.key]
    logger.info(f"The ensemble's {title}: {score:.3f}. Wrote {ws.ENSEMBLE_SUBMISSION}")
