"""Score the GAP systems and their ensemble on a labelled test file, after `start.py gap`."""

import argparse
from pathlib import Path

import numpy as np

from embedding_repair.core.checkpoint.directory import open_source
from embedding_repair.core.metrics import Scorer
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.core.utils.files import read_json
from embedding_repair.core.utils.program import run_as_program
from embedding_repair.data.dataset import load_dataset
from embedding_repair.evaluation.ensemble import combine_members
from stages.support import workspace as ws

KEYS = ("log_loss", "gap_f1", "f1_masculine", "f1_feminine", "f1_ratio")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="data.test, with its A-coref and B-coref columns")
    config, members, own = ws.read_params(), read_json(ws.MEMBERS), read_json(ws.LOGITS)
    checkpoint = open_source(config.model.source or "", config.model.revision)
    data = load_dataset(checkpoint, parser.parse_args().file, None, config)
    if not members or data.digest_ids()["train_ids"] != own["test_ids"]:
        raise RepairError("The last run made no ensemble for the rows of that file.")
    outputs = {name: np.array(member["test"]) for name, member in members.items()}
    outputs["ensemble"] = combine_members(members, own, config.ensemble)[1]
    print(f"| System | {' | '.join(KEYS)} |")
    for name, values in outputs.items():
        scores = Scorer(data.task, data.targets, slices=data.slices).summarize(values, 1)
        print(f"| {name} | {' | '.join(f'{scores[key]:.3f}' for key in KEYS)} |")


if __name__ == "__main__":
    with run_as_program():
        main()
