"""`detect.ignore`: tokens whose rows stay as they are."""

from dataclasses import replace

from embedding_repair.core.checkpoint.damage import MISSING, TableDamage
from embedding_repair.core.checkpoint.tables import Table
from embedding_repair.core.checkpoint.vocabulary import Vocabulary
from embedding_repair.core.config import DetectionConfig
from embedding_repair.core.utils.errors import RepairError


def get_token_ids(vocabulary: Vocabulary, tokens: list[str], setting: str) -> list[int]:
    for token in tokens:
        if token not in vocabulary.ids:
            subwords = vocabulary.tokenizer.tokenize(token)
            raise RepairError(
                f"{setting}: {token!r} is not a token. It is tokenized as {subwords}."
            )
    return [vocabulary.ids[token] for token in tokens]


def get_ignored_ids(vocabulary: Vocabulary, config: DetectionConfig) -> set[int]:
    token_ids = get_token_ids(vocabulary, config.ignore, "detect.ignore")
    for token, token_id in zip(config.ignore, token_ids, strict=True):
        if token in config.tokens or token_id in config.ids:
            setting = "detect.tokens" if token in config.tokens else f"detect.ids, as {token_id}"
            raise RepairError(f"{token!r} is in detect.ignore and in {setting}. Remove one.")
    return set(token_ids)


def exclude_ignored_rows(
    damages: dict[Table, TableDamage], ignored_ids: set[int]
) -> dict[Table, TableDamage]:
    """Move the ignored rows that are faulty to `unused`, so that no step learns from them."""
    remaining = {table: _exclude_rows(damage, ignored_ids) for table, damage in damages.items()}
    has_repair = any(damage.broken for damage in remaining.values())
    for table, damage in damages.items():
        # A table that grows, or whose logits a repair computes, needs a row for every token.
        is_growing = any(row.reason == MISSING for row in remaining[table].broken)
        needs_all_rows = is_growing or (has_repair and table.is_output)
        for row in (
            entry for entry in damage.broken if damage.matches_tokenizer and entry.id in ignored_ids
        ):
            if row.reason == MISSING and needs_all_rows:
                fault = "is missing, and the repair has to create it"
            elif not table.read()[row.id].isfinite().all():
                fault = "is not finite, and would turn the model's outputs into NaN"
            else:
                continue
            raise RepairError(
                f"detect.ignore: the row of {row.token!r} in {table.name} {fault}. Remove the "
                "token from detect.ignore."
            )
    return remaining


def _exclude_rows(damage: TableDamage, token_ids: set[int]) -> TableDamage:
    if not damage.matches_tokenizer:
        return damage
    faulty = {row.id for row in (*damage.broken, *damage.suspect)} & token_ids
    return replace(
        damage,
        broken=[row for row in damage.broken if row.id not in faulty],
        suspect=[row for row in damage.suspect if row.id not in faulty],
        unused=sorted({*damage.unused, *faulty}),
    )
