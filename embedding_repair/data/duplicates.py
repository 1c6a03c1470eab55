"""Finding duplicate texts, whose rows must stay in the same split."""

from collections.abc import Hashable, Sequence


def normalize_text(text: str) -> str:
    return " ".join(text.casefold().split())


def group_rows(*columns: Sequence[Hashable]) -> list[int]:
    """Return each row's group: the first row connected to it by equal values (union-find)."""
    parents = list(range(len(columns[0])))

    def find_root(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    for column in columns:
        first_rows: dict[Hashable, int] = {}
        for row, value in enumerate(column):
            earlier, later = sorted((find_root(first_rows.setdefault(value, row)), find_root(row)))
            parents[later] = earlier
    return [find_root(row) for row in range(len(parents))]
