"""A step's result, and the state of a repair after several."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property, reduce

import torch
from torch import Tensor

from embedding_repair.core.checkpoint.damage import TableDamage
from embedding_repair.core.checkpoint.patch import Patch
from embedding_repair.core.examples import Array


class RowOrigin(IntEnum):
    """Where a broken row's values come from. A row has the highest origin that any step gave it."""

    BROKEN = 0
    ESTIMATED = 1
    PARTLY_RECOVERED = 2
    DONOR = 3
    TRAINED = 4
    # Matches the token's original subwords. Only labels can improve it.
    DISTILLED = 5


@dataclass(frozen=True)
class StepResult:
    """What one step changed.

    Attributes:
        patch: Only the rows and weights that the step changed.
        note: Why it was skipped, or what it left out.
        losses: The training loss of each optimizer step.
        precision: Of the frozen layers.
        origin: Of the rows in `patch`.
        recovered_ids: By table, those of the rows that kept some of their own values.
        finalized_ids: By table, the rows that are as good as new, which no later step may change.
        restored_state: The earlier state that `patch` first goes back to, if any.
        outputs: The model's outputs for the scored examples, which the pipeline adds.
    """

    patch: Patch = field(default_factory=Patch)
    note: str = ""
    losses: list[float] = field(default_factory=list)
    precision: str = "fp32"
    origin: int = RowOrigin.ESTIMATED
    recovered_ids: dict[str, list[int]] = field(default_factory=dict)
    finalized_ids: dict[str, list[int]] = field(default_factory=dict)
    restored_state: str | None = None
    outputs: Array | None = None

    @classmethod
    def skip(cls, reason: str) -> "StepResult":
        return cls(note=reason)

    def summarize(self, step: str) -> str:
        if not self.patch:
            return f"{step}: skipped ({self.note})"
        rows = "1 row" if len(self.patch) == 1 else f"{len(self.patch):,} rows"
        action = f"repaired {rows}"
        if weight_count := sum(weight.numel() for weight in self.patch.weights.values()):
            action = f"fine-tuned {weight_count:,} weights"
            action = f"trained {rows} and {action}" if len(self.patch) else action
        return f"{step}: {action} ({self.note})" if self.note else f"{step}: {action}"


@dataclass(frozen=True)
class RepairState:
    """The patch so far and each row's origin. `results` are by step, after that of UNREPAIRED."""

    results: Mapping[str, StepResult] = field(default_factory=dict)

    def update(self, step: str, result: StepResult) -> "RepairState":
        """Return the state after `step`.

        Raises:
            ValueError: If `result` changes a finalized row, which is a bug in the step.
        """
        base = self.truncate(result.restored_state) if result.restored_state else self
        for table, rows in result.patch.tables.items():
            if len(changed := rows.ids[torch.isin(rows.ids, base._get_finalized_ids(table))]):
                raise ValueError(f"{step} changed finalized rows of {table}: {changed.tolist()}")
        return RepairState({**self.results, step: result})

    def truncate(self, last_step: str) -> "RepairState":
        """Return the state as it was after `last_step`."""
        items = [*self.results.items()]
        return replace(self, results=dict(items[: [*self.results].index(last_step) + 1]))

    @cached_property
    def patch(self) -> Patch:
        """All the steps' patches as one, later rows winning."""
        return reduce(Patch.merge, (result.patch for result in self.results.values()), Patch())

    @property
    def outputs(self) -> dict[str, Array]:
        """By state, for those that were scored."""
        items = self.results.items()
        return {step: result.outputs for step, result in items if result.outputs is not None}

    def get_origins(self, damage: TableDamage) -> Tensor:
        """Return the `RowOrigin` of each of `damage.ids`."""
        origins = torch.zeros_like(damage.ids)
        for result in self.results.values():
            if rows := result.patch.tables.get(damage.table):
                recovered_ids = rows.ids.new_tensor(result.recovered_ids.get(damage.table, []))
                by_origin = {result.origin: rows.ids, RowOrigin.PARTLY_RECOVERED: recovered_ids}
                for origin, ids in by_origin.items():
                    origins = origins.maximum(torch.isin(damage.ids, ids) * int(origin))
        return origins

    def get_mutable_ids(self, damage: TableDamage, max_origin: int = RowOrigin.TRAINED) -> Tensor:
        """Return the broken rows that are not finalized, and whose origin is at most that."""
        is_finalized = torch.isin(damage.ids, self._get_finalized_ids(damage.table))
        return damage.ids[~is_finalized & (self.get_origins(damage) <= max_origin)]

    def _get_finalized_ids(self, table: str) -> Tensor:
        id_lists = (result.finalized_ids.get(table, ()) for result in self.results.values())
        return torch.tensor([token_id for ids in id_lists for token_id in ids], dtype=torch.long)
