"""Formatting results for the terminal."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from embedding_repair.core.step import UNREPAIRED

if TYPE_CHECKING:
    from embedding_repair.core.checkpoint.damage import Damage
    from embedding_repair.validation.verdict import Verdict

EXAMPLES_PER_REASON = 5


def format_damage(damage: "Damage") -> str:
    """Return the summary, and a few tokens for each table and reason, from across the id range."""
    groups = defaultdict(list)
    for row in damage.broken:
        title = f"{row.reason} in {row.table}" if len(damage.tables) > 1 else row.reason
        groups[title].append(f"{row.token!r} ({row.id})")
    lines = [damage.summarize()]
    for title, tokens in groups.items():
        count = min(len(tokens), EXAMPLES_PER_REASON)
        examples = [tokens[index * len(tokens) // count] for index in range(count)]
        remainder = f" and {len(tokens) - count:,} more" if len(tokens) > count else ""
        lines.append(f"  {title}: {', '.join(examples)}{remainder}")
    if any(len(tokens) > EXAMPLES_PER_REASON for tokens in groups.values()):
        lines.append("--json lists every row.")
    return "\n".join(lines)


def format_steps(rows_by_step: Mapping[str, int], verdict: "Verdict") -> str:
    """Return a table of the steps whose rows are exported, or an empty string if there is none."""
    row_counts = {step: f"{count:,}" for step, count in rows_by_step.items() if count}
    if not row_counts:
        return ""
    if not verdict.measure:
        return _align_columns([("step", "rows"), *row_counts.items()])
    scores = {state: f"{score:.4g}" for state, score in verdict.scores.items()}
    rows = [
        (state, row_count, scores.get(state, ""))
        for state, row_count in ({UNREPAIRED: ""} | row_counts).items()
    ]
    return _align_columns([("step", "rows", verdict.measure), *rows])


def _align_columns(rows: Sequence[Sequence[str]]) -> str:
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)]).rstrip()
        for name, *cells in rows
    )
