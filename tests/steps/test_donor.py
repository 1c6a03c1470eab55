"""Taking rows from a healthy model."""

import json
import random

import pytest
import torch
import transformers as tf

from embedding_repair import RepairError, detect, repair, simulate_damage
from tests import tiny

TABLE, WIDTH = tiny.BERT_TABLE, 32
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = [
    a + b + c for a in "bdfgklmnpr" for b in "aeiou" for c in ("n", "x", "lo", "mi", "ru", "t")
]
WORDS += [word + ending for word in WORDS for ending in ("s", "ed")]


def meanings(seed=0):
    """A row for each token, of which its spelling tells a part. Rows favour a few directions."""
    random_ = torch.Generator().manual_seed(seed)
    parts = {it: torch.randn(WIDTH, generator=random_) for it in tiny.LETTERS + "[]ACDEKLMNPSU"}
    own = torch.randn(len(SPECIAL + WORDS), WIDTH, generator=random_)
    spelled = torch.stack([sum(parts[letter] for letter in it[:3]) for it in SPECIAL + WORDS])
    return 0.04 * (own + 0.6 * spelled) * torch.linspace(2, 0.2, WIDTH)


def saved(folder, matrix, tokens=SPECIAL + WORDS):
    model, _ = tiny.build(width=matrix.shape[1], vocab_size=len(tokens))
    model.get_input_embeddings().weight.data = matrix.clone()
    tokenizer = tf.BertTokenizer(vocab={token: i for i, token in enumerate(tokens)})
    return tiny.save(model, tokenizer, folder)


def damaged(folder, matrix, seed=1):
    intact = saved(folder / "intact", matrix)
    return folder / "broken", simulate_damage(intact, folder / "broken", share=0.3, seed=seed)


def error(result, matrix):
    """As a share of the mean row's."""
    rows = tiny.rows(result)
    true = matrix[rows.ids]
    return float((rows.values - true).square().sum() / (true - matrix.mean(0)).square().sum())


@pytest.mark.parametrize("seed", range(3))
def test_a_bases_rows_are_matched_by_token_and_corrected_for_drift(seed, tmp_path):
    base, order = meanings(seed), random.Random(seed).sample(range(5, 5 + len(WORDS)), len(WORDS))
    tuned = 0.97 * base + 0.01
    order = [*range(5), *order]
    donor = saved(tmp_path / "donor", base[order], [(SPECIAL + WORDS)[i] for i in order])
    broken, ids = damaged(tmp_path, tuned, seed)
    result = repair(broken, donor=donor)
    assert error(result, tuned) < 1e-4
    assert result.rows_by_step["donor"] == len(set(ids) - {0})


def test_restored_rows_are_left_alone_and_the_run_says_how_good_they_are(
    intact, broken, tmp_path, capsys
):
    texts = [text for text, _ in tiny.sentences(400, 3)]
    result = repair(broken, train=tiny.sentences(300, 1), texts=texts, donor=intact, out=tmp_path)
    assert {step for step, count in result.rows_by_step.items() if count} == {"donor"}
    assert tiny.weights(tmp_path / "model")[TABLE] == pytest.approx(
        tiny.weights(intact)[TABLE], abs=1e-5
    )
    expected = f"donor: repaired {len(result.broken)} rows (it predicts 100.0% of the variance"
    assert expected in capsys.readouterr().err
    assert json.loads((tmp_path / "manifest.json").read_text())["steps"]["donor"]["rows"]


def test_the_donors_network_is_never_built(tmp_path):
    donor = saved(tmp_path / "donor", meanings())
    tiny.edit_weights(donor, lambda it: [it.pop(name) for name in list(it) if name != TABLE])
    assert error(repair(damaged(tmp_path, meanings())[0], donor=donor), meanings()) < 1e-6


def test_an_unrelated_donor_of_another_width_beats_spelling_in_a_blend(tmp_path):
    own = meanings()
    torch.manual_seed(0)
    other = (own + 0.05 * torch.randn_like(own)) @ torch.randn(WIDTH, 48) / 6
    donor = saved(tmp_path / "donor", other[:700], (SPECIAL + WORDS)[:700])
    (broken, ids), plain = damaged(tmp_path, own), {"structure_prior.enabled": False}
    result = repair(broken, donor=donor, settings=plain)
    assert error(result, own) < 0.8 * error(repair(broken, settings=plain), own)
    assert result.rows_by_step["donor"] == sum(0 < it < 700 for it in ids)
    assert result.rows_by_step["spell_prior"] == sum(it >= 700 for it in ids)


@pytest.mark.parametrize("kind", ["noise", "zeroed", "nan", "other words", "noise where it counts"])
def test_a_useless_or_damaged_donor_does_no_harm(kind, tmp_path):
    (broken, ids), matrix, tokens = damaged(tmp_path, meanings()), meanings(), SPECIAL + WORDS
    torch.manual_seed(0)
    if kind == "other words":
        tokens = SPECIAL + [f"z{word}" for word in WORDS]
    elif kind == "noise":
        matrix = 0.05 * torch.randn_like(matrix)
    else:
        values = {"zeroed": 0.0, "nan": torch.nan}
        matrix[ids] = values.get(kind, matrix.std() * torch.randn(len(ids), WIDTH))
    result = repair(broken, donor=saved(tmp_path / "donor", matrix, tokens))
    assert torch.equal(tiny.rows(result).values, tiny.rows(repair(broken)).values)


def test_a_related_donor_shows_rows_that_noise_replaced(tmp_path):
    base, ids = meanings(), sorted(random.Random(0).sample(range(5, len(WORDS)), 60))
    noisy = base.clone()
    noisy[ids] = base.std() * torch.randn(60, WIDTH, generator=torch.Generator().manual_seed(1))
    healthy, replaced = saved(tmp_path / "healthy", base), saved(tmp_path / "replaced", noisy)
    assert detect(replaced).broken == []
    found = [row.id for row in detect(replaced, donor=healthy).broken]
    assert set(found) <= set(ids)
    assert len(found) >= 55
    # Here the fault is the donor's.
    assert detect(healthy, donor=replaced).broken == []


def test_both_tables_of_a_decoder_come_from_the_donor(tmp_path):
    intact = tiny.save(*tiny.language_model("untied"), tmp_path / "intact")
    simulate_damage(intact, tmp_path / "broken", share=0.25, tables="all")
    repair(tmp_path / "broken", donor=intact, texts=tiny.stories(60, 1), out=tmp_path / "out")
    for name, weight in tiny.weights(tmp_path / "out/model").items():
        assert weight == pytest.approx(tiny.weights(intact)[name], abs=1e-4)


def test_a_bad_donor_is_named_and_a_good_one_is_never_written_over(intact, broken, tmp_path):
    with pytest.raises(RepairError, match=r"The donor: .* does not exist"):
        repair(broken, donor=tmp_path / "absent")
    with pytest.raises(RepairError, match="overlaps the input"):
        repair(broken, donor=intact, out=intact / "out")
