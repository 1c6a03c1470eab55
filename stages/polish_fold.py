"""Polish on every fold but one, and predict that one."""

from embedding_repair.config import RepairConfig
from stages.support.state import run_stage


def main(config: RepairConfig, fold: str) -> None:
    run_stage("polish", config, int(fold))
