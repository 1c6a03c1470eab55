"""Finding rows of normal magnitude that a related donor shows to have been replaced."""

import torch
import torch.nn.functional as F

from embedding_repair.core.checkpoint.chunks import sample_evenly
from embedding_repair.core.checkpoint.damage import TableDamage
from embedding_repair.core.checkpoint.donor import RELATED_COSINE, Donor, is_related
from embedding_repair.core.checkpoint.tables import Table
from embedding_repair.core.checkpoint.vocabulary import Vocabulary
from embedding_repair.core.ridge import build_spelling_features, predict_sparse_ridge

REPLACED = "unlike the donor"
# Fine-tuning leaves a row far closer to its start than this cosine.
MAX_COSINE = 0.4
# The estimate from spelling favors the row whose cosine is higher by this margin. If this fraction
# of such rows favors the donor, the ambiguous rows are attributed likewise.
CLEAR_MARGIN, CONSENSUS_FRACTION = 0.15, 0.95
MAX_NGRAM, ID_BINS, PENALTY, MAX_TRAINING_ROWS = 4, (50, 250, 1000), 3.0, 40_000


def find_replaced_rows(
    table: Table, damage: TableDamage, vocabulary: Vocabulary, donor: Donor
) -> dict[int, str]:
    """Where the two rows differ, either may be damaged. The intact one fits its spelling better."""
    if (aligned := donor.align_matrix(table, damage)) is None:
        return {}
    matrix, ids = table.read(), aligned.select_available(damage.intact_ids)
    cosines = aligned.compute_cosines(matrix, ids)
    # Fine-tuning gives a reserved token its first meaning.
    is_reserved = torch.isin(ids, torch.tensor(vocabulary.reserved_ids, dtype=torch.long))
    matching_ids, differing_ids = (
        sample_evenly(ids[cosines > RELATED_COSINE], MAX_TRAINING_ROWS),
        ids[(cosines < MAX_COSINE) & ~is_reserved],
    )
    if not (is_related(cosines) and len(differing_ids)):
        return {}
    features, matching_rows = (
        build_spelling_features(vocabulary.spellings, MAX_NGRAM, ID_BINS),
        matrix[matching_ids].float(),
    )
    mean = matching_rows.mean(0)
    estimates = predict_sparse_ridge(
        features[matching_ids.numpy()],
        matching_rows - mean,
        features[differing_ids.numpy()],
        PENALTY,
    )
    margins = F.cosine_similarity(aligned.get_rows(differing_ids) - mean, estimates)
    margins -= F.cosine_similarity(matrix[differing_ids] - mean, estimates)
    clear_margins = margins[margins.abs() > CLEAR_MARGIN]
    is_donor_favored = (
        len(clear_margins) > 0 and float((clear_margins > 0).float().mean()) >= CONSENSUS_FRACTION
    )
    threshold = -CLEAR_MARGIN if is_donor_favored else CLEAR_MARGIN
    return dict.fromkeys(differing_ids[margins > threshold].tolist(), REPLACED)
