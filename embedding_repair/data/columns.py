"""Matching a file's columns to their roles: the text, the label, the id and named columns."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from embedding_repair.core.config import DataConfig
from embedding_repair.core.types import ColumnSpec, InputSchema, normalize_name
from embedding_repair.core.utils.errors import RepairError

# For each role, the names that are tried first and those that are tried next.
DEFAULT_NAMES: dict[str, list[Sequence[str]]] = {
    "text": [("text",), ("texts", "tweet", "sentence", "content", "review", "comment", "message")],
    "label": [("labels", "label"), ("class", "target", "sentiment", "category")],
    "id": [("id",)],
}
# Values under these names often repeat, so they are the ids only if they are unique.
FALLBACK_ID = "fallback id"
FALLBACK_ID_NAMES = ("textid", "text id", "tweetid", "tweet id", "unnamed: 0", "index level 0")
NAMED = ":"  # The prefix of a role that is a literal column name.
TEMPLATE_FIELD = re.compile(r"\{\{|\}\}|\{([^{}!]+)\}")
# A row's location in its file, and its value for each role.
Row = tuple[str, dict[str, Any]]


@dataclass(frozen=True)
class Columns:
    """`others` are more columns to read. `id_names` are tried before the id's default name."""

    config: DataConfig
    labeled: bool
    others: Sequence[str] = ()
    schema: InputSchema = field(default_factory=InputSchema)
    id_names: Sequence[str] = ()

    @cached_property
    def template_roles(self) -> dict[str, ColumnSpec]:
        template = self.config.template or ""
        roles = {
            NAMED + name: ColumnSpec(name) for name in TEMPLATE_FIELD.findall(template) if name
        }
        if template and (not roles or re.search("[{}]", TEMPLATE_FIELD.sub("", template))):
            raise RepairError("data.template: put columns' names in braces; double a plain brace.")
        return roles

    @cached_property
    def roles(self) -> dict[str, ColumnSpec]:
        """The columns to read, the text's first. An unlabeled file's labels are never read."""
        config, schema = self.config, self.schema
        text = ColumnSpec(config.text_column or (*schema.text_names, "text")[0], schema.text_names)
        roles = dict(self.template_roles or {"text": text})
        if self.labeled:
            targets = schema.target_columns or map(ColumnSpec, config.targets or ())
            label = ColumnSpec(config.label_column or "labels")
            roles |= {NAMED + spec.name: spec for spec in targets} or {"label": label}
        is_id_optional = self.labeled or not config.id_column
        roles["id"] = ColumnSpec(config.id_column or "id", (*self.id_names,), is_id_optional)
        return roles | {
            NAMED + spec.name: spec for spec in (*map(ColumnSpec, self.others), *schema.columns)
        }

    def find_indices(self, role: str, header: Sequence[str]) -> list[int]:
        name = role[1:] if role.startswith(NAMED) else getattr(self.config, f"{role}_column")
        if name and name in header:
            return [index for index, cell in enumerate(header) if cell == name]
        aliases = self.roles[role].aliases if role in self.roles else ()
        tiers: list[Sequence[str]] = [[normalize_name(alias)] for alias in aliases]
        if name:
            tiers = [[normalize_name(name)], *(tiers if role.startswith(NAMED) else ())]
        for names in tiers if name else tiers + DEFAULT_NAMES[role]:
            if indices := [
                index for index, cell in enumerate(header) if normalize_name(cell) in names
            ]:
                return indices
        return []

    def count_roles(self, header: Sequence[str]) -> int:
        """Return how many roles these cells would fill as the header."""
        roles = {role for role in {*DEFAULT_NAMES, *self.roles} if self.find_indices(role, header)}
        return len(roles | {"id" for cell in header if normalize_name(cell) in FALLBACK_ID_NAMES})

    def match(self, header: Sequence[str], location: str, index_name: str = "") -> dict[str, int]:
        """Return each role's column index. `index_name` is the file's index column."""
        indices, roles = {}, dict(self.roles)
        if self.schema.has_words and self.find_indices(NAMED + self.schema.columns[0].name, header):
            roles.pop("text", None)
        for role, spec in roles.items():
            advice = "" if role.startswith(NAMED) else f" Set data.{role}_column to the right one."
            if len(matches := self.find_indices(role, header)) == 1:
                indices[role] = matches[0]
            elif matches:
                cause = f"{[header[i] for i in matches]} could each be the {role.lstrip(NAMED)}"
                raise RepairError(f"{location}: {cause} column.{advice}")
            elif not spec.is_optional:
                cause = f"no column is named {spec.name!r} in {[cell[:30] for cell in header[:12]]}"
                raise RepairError(f"{location}: {cause}.{advice}")
        self._check_distinct(indices, header, location)
        if "id" in indices or self.config.id_column or not header:
            return indices
        # pandas writes its index as a first column without a name.
        names = [normalize_name(header[0]) or "unnamed: 0", *map(normalize_name, header[1:])]
        used = {index for role, index in indices.items() if role[1:] not in self.others}
        for name in (*FALLBACK_ID_NAMES, normalize_name(index_name)):
            if name and name in names and names.index(name) not in used:
                return indices | {FALLBACK_ID: names.index(name)}
        return indices

    def _check_distinct(
        self, indices: dict[str, int], header: Sequence[str], location: str
    ) -> None:
        names = [*(self.config.targets or ()), *(spec.name for spec in self.schema.target_columns)]
        targets = [
            indices[role]
            for role in ("label", *(NAMED + name for name in names))
            if role in indices
        ]
        inputs = ["text", "id", *(NAMED + spec.name for spec in self.schema.columns)]
        if len(used := targets + [indices[role] for role in inputs if role in indices]) > len(
            set(used)
        ):
            raise RepairError(f"{location}: the text, label and id must be different columns.")
        if leaked := [
            header[indices[role]] for role in self.template_roles if indices[role] in targets
        ]:
            raise RepairError(f"{location}: data.template would leak the target {leaked[0]!r}.")
