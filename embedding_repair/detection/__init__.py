"""Detecting broken embedding rows."""

from embedding_repair.core.checkpoint.damage import MISSING, NEW, Damage, TableDamage
from embedding_repair.core.checkpoint.donor import Donor
from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.checkpoint.table_search import check_tie_flag
from embedding_repair.core.checkpoint.tables import Table
from embedding_repair.core.checkpoint.validation import validate_checkpoint
from embedding_repair.core.config import DetectionConfig
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.core.utils.memory import keep_freed_memory
from embedding_repair.detection.ignore import exclude_ignored_rows, get_ignored_ids
from embedding_repair.detection.replaced import find_replaced_rows
from embedding_repair.detection.scale import scan_layers
from embedding_repair.detection.table import TableChecker, check_bias

# The row counts of one tokenizer's tables differ only by their padding.
MAX_PADDING_FRACTION = 0.05


def detect_damage(
    source: ModelSource,
    config: DetectionConfig,
    donor: ModelSource | None = None,
    *,
    requires_head: bool = True,
) -> Damage:
    """Return the damage of each table of `source`, in the order of `find_embeddings`.

    A related `donor` also reveals replaced rows. Pass `requires_head=False` if the head is about to
    be replaced. Raise `RepairError` if the model is unusable beyond its embedding rows.
    """
    keep_freed_memory(of_any_size=False)
    vocabulary, tables = source.vocabulary, source.find_embeddings()
    tokens, base_size = vocabulary.tokens, vocabulary.base_size
    min_row_count = min(
        (table.row_count for table in tables if table.row_count >= base_size), default=None
    )
    if min_row_count is None:
        raise RepairError(
            f"The tokenizer of {source.name} has {len(tokens):,} tokens, but its embedding "
            f"table has only {tables[0].row_count:,} rows. They do not belong together."
        )
    ignored_ids = get_ignored_ids(vocabulary, config)
    warnings = validate_checkpoint(source, requires_head=requires_head)
    warnings += check_tie_flag(source, tables)
    layer_scale = scan_layers(source, tables)
    donor_tables = Donor(donor, vocabulary) if donor and config.automatic else None
    damages: dict[Table, TableDamage] = {}
    for table in sorted(tables, key=lambda other: (other.is_bias, not other.is_output)):
        output_damage = next((damage for other, damage in damages.items() if other.is_output), None)
        if table.is_bias and output_damage:
            damages[table] = check_bias(table, output_damage, vocabulary)
            continue
        matches_tokenizer = (
            base_size <= table.row_count <= min_row_count * (1 + MAX_PADDING_FRACTION)
        )
        damage = TableChecker(source, table, vocabulary, matches_tokenizer, config).find_damage(
            layer_scale, output_damage
        )
        if donor_tables and matches_tokenizer:
            damage = damage.with_broken(
                find_replaced_rows(table, damage, vocabulary, donor_tables), tokens
            )
        damages[table] = damage

    # A token that is new in one table is new in all.
    new_ids = {row.id for damage in damages.values() for row in damage.broken if row.reason == NEW}
    for table, damage in damages.items():
        if damage.matches_tokenizer:
            reasons = dict.fromkeys(new_ids - set(damage.ids.tolist()), NEW)
            reasons |= dict.fromkeys(range(table.stored_row_count, table.row_count), MISSING)
            damages[table] = damage.with_broken(reasons, tokens)
    damages = exclude_ignored_rows(damages, ignored_ids)
    return Damage([damages[table] for table in tables], warnings)
