"""Recover [CLS] and [SEP] from the intact weights."""

from embedding_repair.config import RepairConfig
from stages.support.state import run_stage


def main(config: RepairConfig) -> None:
    run_stage("structure_prior", config)
