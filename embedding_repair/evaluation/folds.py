"""Splitting labelled texts so that a group, or the copies of a text, stay on one side."""

import warnings
from collections.abc import Sequence

import numpy as np

from embedding_repair.config import CvConfig
from embedding_repair.core.utils.errors import RepairError


def assign_folds(groups: Sequence[int], strata: Sequence[int], config: CvConfig) -> list[int]:
    """Each text's fold. Every fold gets about the same mix of strata."""
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

    options = {"n_splits": len(config.folds), "shuffle": True, "random_state": config.seed}
    _, first, group_of = np.unique(groups, return_index=True, return_inverse=True)
    if config.group_column:
        splits = StratifiedGroupKFold(**options).split(strata, strata, groups)
        first = group_of = np.arange(len(groups))
    else:
        # Copies of a text count once, in the stratum of the first.
        splits = StratifiedKFold(**options).split(first, np.array(strata)[first])
    folds = np.empty(len(first), int)
    # A stratum too small to be in every fold is spread as far as it goes.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        for fold, (_, held_out) in enumerate(splits):
            folds[held_out] = fold
    if len(set(folds)) < len(config.folds):
        raise RepairError("The groups leave a fold empty. Shorten cv.folds, or change cv.seed.")
    return list(folds[group_of].tolist())
