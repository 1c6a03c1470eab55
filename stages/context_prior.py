"""Train frequent broken rows to fit their contexts in all the given texts."""

from embedding_repair.config import RepairConfig
from stages.support.state import run_stage


def main(config: RepairConfig) -> None:
    run_stage("context_prior", config)
