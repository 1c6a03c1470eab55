"""Guess every broken row from what survived of it and from its token's spelling."""

from embedding_repair.config import RepairConfig
from stages.support.state import run_stage


def main(config: RepairConfig) -> None:
    run_stage("spell_prior", config)
