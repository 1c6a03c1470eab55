"""Calibrate a language model's guessed output rows."""

from embedding_repair.config import RepairConfig
from stages.support.state import run_stage


def main(config: RepairConfig) -> None:
    run_stage("output_prior", config)
