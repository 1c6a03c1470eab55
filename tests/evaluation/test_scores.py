import random

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix, f1_score

from embedding_repair.config import CvConfig
from embedding_repair.core.metrics import Scorer
from embedding_repair.data.duplicates import group_rows, normalize_text
from embedding_repair.evaluation.folds import assign_folds
from embedding_repair.tasks.classification import ClassificationTask


@pytest.mark.parametrize("seed", range(20))
def test_scores_agree_with_scikit_learn(seed):
    labels, guesses = np.random.default_rng(seed).integers(0, 5, (2, 24))
    folds = np.arange(24) % 3
    truth = Scorer(ClassificationTask(list("abcde")), labels.tolist(), folds.tolist())
    expected = [
        f1_score(labels[folds == k], guesses[folds == k], average="macro") for k in range(3)
    ]
    assert truth.score_folds(guesses.tolist()) == pytest.approx(expected)
    assert (
        truth.task.metric.compute_confusion_matrix(labels, guesses)
        == confusion_matrix(labels, guesses, labels=range(5))
    ).all()


def test_the_paired_interval_matches_resampling_rows():
    draw = np.random.default_rng(0)
    labels = draw.integers(0, 3, 400)
    base = np.where(draw.random(400) < 0.5, labels, draw.integers(0, 3, 400))
    better = np.where(draw.random(400) < 0.2, labels, base)
    leads = [
        f1_score(labels[rows], better[rows], average="macro")
        - f1_score(labels[rows], base[rows], average="macro")
        for rows in draw.integers(0, 400, (400, 400))
    ]
    truth = Scorer(ClassificationTask(list("abc")), labels.tolist())
    interval = truth.compute_interval(better.tolist(), base.tolist(), 4000, 0)
    assert interval == pytest.approx(np.quantile(leads, [0.025, 0.975]), abs=0.006)
    assert truth.compute_interval(base.tolist(), base.tolist(), 100, 0) == (0, 0)


@pytest.mark.parametrize("seed", range(10))
def test_folds_are_stratified_and_keep_duplicates_together(seed):
    draw = random.Random(seed)
    numbers = [*range(90), *draw.choices(range(90), k=60)]
    texts = [draw.choice([f"text {n}", f" TEXT  {n}"]) for n in numbers]
    folds = assign_folds(
        group_rows([*map(normalize_text, texts)]), [n % 3 for n in numbers], CvConfig(seed=seed)
    )
    assert folds == [folds[n] for n in numbers]
    assert all(folds[label:90:3].count(fold) == 6 for label in range(3) for fold in range(5))
