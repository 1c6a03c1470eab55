"""Combining finished experiments from their stored outputs, without running a model."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from embedding_repair.config import EnsembleConfig
from embedding_repair.core.examples import Array, Targets
from embedding_repair.core.task.base import Task
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.evaluation.linear import predict_out_of_fold
from embedding_repair.tasks import restore_task

# The keys in which all members must agree, and their descriptions.
SHARED_KEYS = {
    "kind": "task",
    "regression": "kind of target",
    "names": "classes or targets, or their order",
    "train_ids": "labelled rows' ids",
    "test_ids": "test rows' ids",
    "labels": "labels",
    "folds": "folds",
}
# An experiment's `out_of_fold` and `test` outputs, and the values of SHARED_KEYS.
Member = Mapping[str, Any]


def combine_members(
    members: Mapping[str, Member], current: Member, config: EnsembleConfig
) -> tuple[Array, Array]:
    """Return the out-of-fold outputs for the labeled rows, and the outputs for the test rows."""
    for name, member in members.items():
        for key, description in SHARED_KEYS.items():
            if member.get(key) != current.get(key):
                raise RepairError(
                    f"The experiment {name} differs from this run in its {description}, so it "
                    "cannot join the ensemble. Run both with the same data and cv settings."
                )
    learner = partial(
        _stack if config.method == "stacked" else _blend, restore_task(current), config
    )
    training, test = (
        np.stack([member[key] for member in members.values()], 1) for key in ("out_of_fold", "test")
    )
    targets = current["labels"]
    return predict_out_of_fold(learner, training, targets, current["folds"]), learner(
        training, targets, test
    )


def _blend(
    task: Task, config: EnsembleConfig, training: Array, targets: Targets, queries: Array
) -> Array:
    """Return a mean of `queries`, which like `training` are outputs by [row, member, output]."""
    from scipy.optimize import minimize

    def compute_loss(weights: Any) -> float:
        blended = task.blender.blend_outputs(list(training.swapaxes(0, 1)), weights)
        return task.blender.compute_loss(
            blended, targets, is_balanced=config.class_weights == "balanced"
        )

    member_count = training.shape[1]
    weights = [1 / member_count] * member_count
    if config.method == "weighted":
        # Relative to the plain mean's loss, so that the tolerance suits targets of any scale.
        scale = compute_loss(weights) or 1
        weights = minimize(
            lambda weights: compute_loss(weights) / scale,
            weights,
            method="SLSQP",
            bounds=[(0, 1)] * member_count,
            constraints={"type": "eq", "fun": lambda weights: weights.sum() - 1},
        ).x
    return task.blender.blend_outputs(list(queries.swapaxes(0, 1)), weights)


def _stack(
    task: Task, config: EnsembleConfig, training: Array, targets: Targets, queries: Array
) -> Array:
    if not (model := task.linear_model):
        raise RepairError("ensemble.method=stacked needs classes or values. Use weighted or mean.")
    training, queries = (
        model.invert_expectation(model.compute_expectation(outputs)).reshape(len(outputs), -1)
        for outputs in (training, queries)
    )
    mean, std = training.mean(0), training.std(0).clip(1e-12)
    is_balanced = config.class_weights == "balanced"
    return model.fit_predict(
        (training - mean) / std, targets, (queries - mean) / std, config.penalty, is_balanced
    )
