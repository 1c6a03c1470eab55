"""Cross-validating a linear model, such as the TF-IDF baseline."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from embedding_repair.core.examples import Array, Targets
from embedding_repair.core.task.decoder import LinearModel

# Given training features, their targets and query features, returns the queries' outputs.
Learner = Callable[[Any, Targets, Any], Array]


def predict_out_of_fold(
    learner: Learner, features: Any, targets: Targets, folds: Sequence[int]
) -> Array:
    """Return each row's outputs from a fit on the other folds."""
    masks = (np.array(folds) == fold for fold in np.unique(folds))
    by_fold = [
        learner(features[~mask], [*compress(targets, ~mask)], features[mask]) for mask in masks
    ]
    return merge_fold_outputs(by_fold, folds)


def merge_fold_outputs(by_fold: Sequence[Array], folds: Sequence[int]) -> Array:
    """Return the folds' outputs for their held-out rows, in the order of the rows."""
    return np.concatenate(by_fold)[np.argsort(np.argsort(folds, kind="stable"))]


def predict_with_tfidf(
    model: LinearModel,
    texts: Sequence[str],
    targets: Targets,
    folds: Sequence[int],
    *,
    is_balanced: bool,
) -> Array:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_union

    features = make_union(
        TfidfVectorizer(token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), sublinear_tf=True),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True),
    ).fit_transform(texts)
    learner = partial(model.fit_predict, alpha=None, is_balanced=is_balanced)
    return predict_out_of_fold(learner, features, targets, folds)
