"""What a report is drawn from."""

from dataclasses import dataclass
from typing import Any

from embedding_repair.core.metrics import Scorer
from embedding_repair.core.state import RepairState
from embedding_repair.core.types import ModelInput
from embedding_repair.validation.verdict import Verdict


@dataclass(frozen=True)
class ReportData:
    """`predictions` are by state, for a prefix of `texts`. No state trained on their labels."""

    texts: list[ModelInput]
    scorer: Scorer | None
    predictions: dict[str, list[Any]]
    state: RepairState
    verdict: Verdict
