"""Take the steps of the polish that the folds have in common."""

from embedding_repair.config import RepairConfig
from embedding_repair.core.utils.files import read_json
from embedding_repair.steps import POLISH
from embedding_repair.steps.polish.shared import train_snapshots
from stages.support import workspace as ws
from stages.support.state import add_labels, load_inputs, load_priors, lock_cpu, save_snapshots


def main(config: RepairConfig) -> None:
    inputs = add_labels(load_inputs(config))
    with lock_cpu(config):
        save_snapshots(
            train_snapshots(
                inputs.model,
                inputs.data,
                load_priors(inputs),
                read_json(ws.FOLDS),
                config.get_step_config(POLISH),
            )
        )
