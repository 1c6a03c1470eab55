"""Distinguishing added words whose rows were only initialized from trained ones."""

import math
import re

import torch
import torch.nn.functional as F
from torch import Tensor

from embedding_repair.core.checkpoint.chunks import sample_evenly
from embedding_repair.core.checkpoint.subwords import Subwords
from embedding_repair.core.checkpoint.vocabulary import Vocabulary
from embedding_repair.detection.row_statistics import RowStatistics, select_trailing_run

# Excludes markup such as <tool_call>, whose meaning does not follow from its spelling.
WORD = re.compile(r"[^<\[]*[^\s<\[][^<\[]*")
# As a fraction of a typical row's distance from the mean. It allows for rounding to 16 bits.
RESIDUAL_TOLERANCE = 0.02
# The sample sizes needed to test norms, and to test a small cosine.
MIN_GROUP_SIZE, LARGE_GROUP_SIZE = 3, 8
# Rows of one random initialization have norms within this ratio, and a std within this ratio of
# that of i.i.d. values.
MAX_NORM_RATIO, MAX_STD_RATIO = 1.5, 1.5
# The mean cosine to the subwords' rows is above the first if trained, below the second if random.
TRAINED_SIMILARITY, RANDOM_SIMILARITY, SAMPLE_WORDS = 0.15, 0.07, 512


def find_new_words(
    stats: RowStatistics, vocabulary: Vocabulary, suspect_ids: set[int]
) -> list[int]:
    """Return the untrained added words. Any added word in `suspect_ids` counts as one."""
    healthy_ids = set(stats.healthy_ids.tolist())
    added = {
        i: split
        for i, split in vocabulary.subwords.items()
        if i >= vocabulary.base_size and i in healthy_ids
    }
    unknown_ids = [*healthy_ids & {vocabulary.tokenizer.unk_token_id}]
    new_ids = {
        i
        for i, split in added.items()
        if _is_linear_combination(stats, i, [*split.ids, *split.bare_ids, *unknown_ids])
    }
    words = {i: added[i] for i in sorted(added) if WORD.fullmatch(vocabulary.tokens[i])}
    new_ids |= words.keys() & suspect_ids
    # The similarity to an unknown token's row is uninformative.
    remaining = {
        i: split
        for i, split in words.items()
        if i not in new_ids and not set(unknown_ids) & set(split.ids)
    }
    return sorted(new_ids.union(_find_random_rows(stats, vocabulary, remaining)))


def _is_linear_combination(stats: RowStatistics, token_id: int, basis_ids: list[int]) -> bool:
    """Test for a mean, sum or copy of the rows `basis_ids` and the mean row."""
    basis = torch.cat([stats.matrix[basis_ids].double().nan_to_num(0, 0, 0), stats.mean[None]]).T
    row = stats.matrix[token_id].double()
    residual = row - basis @ (torch.linalg.pinv(basis) @ row)
    return (
        len(basis_ids) < len(row) / 2 and float(residual.norm()) < RESIDUAL_TOLERANCE * stats.radius
    )


def _find_random_rows(
    stats: RowStatistics, vocabulary: Vocabulary, words: dict[int, Subwords]
) -> list[int]:
    """Return the trailing words if their rows are random, with any scale and distribution.

    Training moves frequent words further than rare ones, and both toward their subwords.
    """
    if len(words) < MIN_GROUP_SIZE:
        return []
    ids = torch.tensor([*words])
    norms = (stats.matrix[ids].float() - stats.mean).norm(dim=1)
    ratios = norms / norms[-LARGE_GROUP_SIZE:].median()
    run_ids = select_trailing_run(ids, (ratios < MAX_NORM_RATIO) & (ratios > 1 / MAX_NORM_RATIO))
    if len(run_ids) < MIN_GROUP_SIZE:
        return []
    rows, norms = stats.matrix[run_ids].float(), norms[-len(run_ids) :]
    is_related = _compute_similarity(stats, {i: words[i].ids for i in run_ids}) > RANDOM_SIMILARITY
    if len(run_ids) >= LARGE_GROUP_SIZE and is_related:
        return []
    if _has_iid_norms(rows) and not _has_iid_norms(stats.sample):
        return run_ids
    is_full_size = 1 / MAX_NORM_RATIO < float(norms.median()) / stats.radius < MAX_NORM_RATIO
    is_informative = _compute_similarity(stats, _find_stems(stats, vocabulary)) > TRAINED_SIMILARITY
    return run_ids if len(run_ids) >= LARGE_GROUP_SIZE and is_full_size and is_informative else []


def _has_iid_norms(rows: Tensor) -> bool:
    """Return whether the centered norms vary as little as those of i.i.d. rows."""
    norms = (rows - rows.mean(0)).norm(dim=1)
    return float(norms.std() / norms.mean()) < MAX_STD_RATIO / math.sqrt(2 * rows.shape[1])


def _compute_similarity(stats: RowStatistics, subword_ids: dict[int, list[int]]) -> float:
    """Return the mean centered cosine between each row and the mean of its subwords' rows."""
    if len(subword_ids) < 2:
        return 0
    rows = stats.matrix[[*subword_ids]].float()
    means = torch.stack([stats.matrix[ids].float().mean(0) for ids in subword_ids.values()])
    means = means.nan_to_num(0, 0, 0)
    return float(F.cosine_similarity(rows - rows.mean(0), means - means.mean(0)).mean())


def _find_stems(stats: RowStatistics, vocabulary: Vocabulary) -> dict[int, list[int]]:
    """Map a sample of the base tokens to the longest other token that is a prefix of each."""
    stems, base_ids = {}, stats.healthy_ids[stats.healthy_ids < vocabulary.base_size]
    for token_id in sample_evenly(base_ids, SAMPLE_WORDS).tolist():
        token = vocabulary.tokens[token_id]
        prefixes = (token[:end] for end in range(len(token) - 1, 1, -1))
        if stem := next((prefix for prefix in prefixes if prefix in vocabulary.ids), None):
            stems[token_id] = [vocabulary.ids[stem]]
    return stems
