"""Polish on all the labelled texts."""

from embedding_repair.config import RepairConfig
from stages.support.state import run_stage


def main(config: RepairConfig) -> None:
    run_stage("polish", config)
