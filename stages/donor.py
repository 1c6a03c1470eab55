"""Take broken rows from the healthy model in `donor.source`, if there is one."""

from embedding_repair.config import RepairConfig
from stages.support.state import run_stage


def main(config: RepairConfig) -> None:
    run_stage("donor", config)
