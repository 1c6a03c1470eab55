"""Find the broken rows, encode the texts, and score the model without any repair."""

from dataclasses import replace

from embedding_repair import pipeline
from embedding_repair.config import RepairConfig
from embedding_repair.core.baselines import fill_with_mean
from embedding_repair.core.checkpoint.patch import Patch
from embedding_repair.core.step import UNREPAIRED
from embedding_repair.core.types import TextSplits
from embedding_repair.core.utils.files import read_json, write_json
from embedding_repair.pipeline.inputs import RepairInputs
from embedding_repair.pipeline.scoring import PreviousOutputs, compute_outputs
from stages.support import workspace as ws
from stages.support.sources import open_registered_source
from stages.support.state import load_donor, lock_cpu, save_inputs


def main(config: RepairConfig) -> None:
    train, test, plain = map(read_json, (ws.TRAIN_TEXTS, ws.TEST_TEXTS, ws.PLAIN_TEXTS))
    texts = TextSplits(train, test, plain, **read_json(ws.READING))
    inputs = RepairInputs.from_texts(
        open_registered_source(read_json(ws.MODEL)), texts, config, load_donor()
    )
    save_inputs(inputs)
    with lock_cpu(config):
        before = pipeline.create_initial_state(inputs).outputs.get(UNREPAIRED)
        outputs = {UNREPAIRED: before}
        if before is not None and inputs.model.damage.broken:
            filled = fill_with_mean(inputs.model)
            outputs["mean_fill"] = compute_outputs(
                inputs, filled, "mean_fill", PreviousOutputs(before, filled)
            )
        if before is not None and (truth := read_json(ws.DEMO_TRUTH)):
            inputs.model.release_frozen_model()
            intact = open_registered_source(truth["intact"])
            inputs = replace(
                inputs, model=replace(inputs.model, source=intact, tables=intact.find_embeddings())
            )
            outputs["intact"] = compute_outputs(inputs, Patch(), "intact")
    scored = {state: values.tolist() for state, values in outputs.items() if values is not None}
    write_json(ws.BASELINES, scored, indent=None)
