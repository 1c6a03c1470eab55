"""The result of detection."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

# The reasons for a row that was never trained.
NEW, MISSING = "new", "missing"


@dataclass(frozen=True)
class BrokenRow:
    id: int
    token: str
    reason: str
    table: str


@dataclass(frozen=True)
class TableDamage:
    """`size` is the number of checked rows, and `typical_norm` the L2 norm of a healthy row.

    `unused` rows, such as padding, are neither broken nor usable as training data. `suspect` rows
    look under-trained, but the model works with them. `matches_tokenizer` is false for a table that
    is indexed by another tokenizer than the source's.
    """

    table: str
    size: int
    typical_norm: float
    matches_tokenizer: bool
    broken: list[BrokenRow]
    unused: list[int]
    suspect: list[BrokenRow] = field(default_factory=list)

    @cached_property
    def ids(self) -> Tensor:
        return torch.tensor([row.id for row in self.broken], dtype=torch.long)

    @cached_property
    def intact_ids(self) -> Tensor:
        intact = torch.ones(self.size, dtype=torch.bool)
        intact[self.ids] = intact[self.unused] = False
        return intact.nonzero()[:, 0]

    def with_broken(self, reasons: Mapping[int, str], tokens: Sequence[str]) -> "TableDamage":
        """Return a copy in which the ids in `reasons` are also broken."""
        added = {i: BrokenRow(i, tokens[i], reason, self.table) for i, reason in reasons.items()}
        rows = {row.id: row for row in self.broken} | added
        return replace(
            self,
            broken=[rows[i] for i in sorted(rows)],
            unused=[i for i in self.unused if i not in rows],
            suspect=[row for row in self.suspect if row.id not in rows],
        )

    def select_rows(self, ids: Tensor) -> "TableDamage":
        """Restrict `broken` to `ids`. The other broken rows become `unused`."""
        selected_ids = set(ids.tolist())
        other_ids = [row.id for row in self.broken if row.id not in selected_ids]
        broken = [row for row in self.broken if row.id in selected_ids]
        return replace(self, broken=broken, unused=sorted([*self.unused, *other_ids]))

    def simulate_broken(self, ids: Tensor, tokens: Sequence[str]) -> "TableDamage":
        """Return a copy in which exactly `ids` are broken, even those that are intact."""
        return self.with_broken(dict.fromkeys(ids.tolist(), ""), tokens).select_rows(ids)

    def summarize(self) -> str:
        reasons = Counter(row.reason for row in self.broken).most_common()
        counts = ", ".join(f"{count:,} {reason}" for reason, count in reasons)
        return f"{len(self.broken):,} of {self.size:,} rows are broken: {counts}."


@dataclass(frozen=True)
class Damage:
    """`warnings` describes the checkpoint's faults outside its rows, such as a wrapper's prefix."""

    tables: list[TableDamage]
    warnings: list[str] = field(default_factory=list)

    @property
    def input_table(self) -> TableDamage:
        """The damage of the input embeddings."""
        return self.tables[0]

    @property
    def vocabulary_size(self) -> int:
        return self.input_table.size

    @cached_property
    def broken(self) -> list[BrokenRow]:
        return [row for table in self.tables for row in table.broken]

    @property
    def suspect(self) -> list[BrokenRow]:
        return [row for table in self.tables for row in table.suspect]

    def to_json(self) -> dict[str, Any]:
        content = asdict(self)
        for table in content["tables"]:
            table["spelled"] = table.pop("matches_tokenizer")
        return content

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Damage":
        tables = []
        for table in content["tables"]:
            rows = {key: [BrokenRow(**row) for row in table[key]] for key in ("broken", "suspect")}
            fields = table | rows
            tables.append(TableDamage(matches_tokenizer=fields.pop("spelled"), **fields))
        return cls(tables, content["warnings"])

    def summarize(self) -> str:
        summary = " ".join(
            f"In {table.table}, {table.summarize()}" for table in self.tables if table.broken
        )
        if not self.broken:
            row_count = sum(table.size for table in self.tables)
            subject = "No row" if self.warnings else "Nothing"
            summary = f"{subject} is broken: all {row_count:,} rows look healthy."
        elif len(self.tables) == 1:
            summary = self.input_table.summarize()
        if count := len({row.id for row in self.suspect}):
            tokens = "1 token looks" if count == 1 else f"{count:,} tokens look"
            summary += f" {tokens} under-trained; detect.suspects=true repairs such rows too."
        return " ".join([summary, *self.warnings])
