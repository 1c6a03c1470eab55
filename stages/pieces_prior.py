"""Teach each added word to act as its old pieces did."""

from embedding_repair.config import RepairConfig
from stages.support.state import run_stage


def main(config: RepairConfig) -> None:
    run_stage("pieces_prior", config)
