"""Fetching the stored outputs of finished experiments from DVC's cache."""

import json
from typing import Any

from embedding_repair.core.utils.errors import RepairError, get_first_line
from stages.support import workspace as ws


def fetch_member(name: str) -> dict[str, Any]:
    from dvc.api import read

    try:
        found = json.loads(read(ws.LOGITS.as_posix(), repo=str(ws.ROOT), rev=name, mode="rb"))
    except Exception as error:  # Git, the cache and remotes each fail in their own way.
        raise RepairError(
            f"ensemble.experiments: cannot read the outputs of {name!r} ({get_first_line(error)}). "
            "It must be a finished experiment, as listed by `dvc exp list -A`, or a commit whose "
            "outputs are in the cache."
        ) from error
    if found["format_version"] > ws.LOGITS_FORMAT_VERSION:
        raise RepairError(f"A later release ran the experiment {name!r}. Upgrade to read it.")
    return dict(found)
