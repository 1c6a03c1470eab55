"""What a large model or a long wait asks for, shown on small ones."""

import numpy as np
import pytest
import torch
import transformers as tf
from sklearn.linear_model import Ridge

from embedding_repair import RepairError, repair, simulate_damage
from embedding_repair.core.checkpoint.patch import Patch
from embedding_repair.core.ridge import RowRegression
from embedding_repair.core.runtime import calibration_batch, lm_head
from embedding_repair.core.utils import log, memory
from tests import tiny
from tests.helpers import predict_outputs

TEXTS = tiny.stories(60, 1)


def save_damaged_bf16_model(kind, directory):
    intact, tokenizer = tiny.language_model(kind)
    tiny.save(intact.bfloat16(), tokenizer, directory / "intact")
    simulate_damage(directory / "intact", directory / "broken", share=0.25, tables="all")
    return directory / "broken"


@pytest.mark.parametrize("kind", ["tied", "untied", "masked", "seq2seq"])
def test_a_large_model_stays_in_16_bits_and_gets_the_same_repair(kind, tmp_path, monkeypatch):
    broken = save_damaged_bf16_model(kind, tmp_path)
    settings = {"runtime.precision": "fp32", "structure_prior.steps": 4, "language.max_steps": 4}
    small = repair(broken, texts=TEXTS, settings=settings)
    monkeypatch.setattr("embedding_repair.core.checkpoint.source.LARGE_MODEL_PARAMETERS", 0)
    monkeypatch.setattr(lm_head, "CHUNK_VALUE_COUNT", 1000)
    monkeypatch.setattr(calibration_batch, "LM_HEAD_VALUE_COUNT", 1000)
    large = repair(broken, texts=TEXTS, settings=settings)
    assert large._inputs.model.load_frozen_model().embedding.matrix.dtype == torch.bfloat16
    for name, rows in small.patch.tables.items():
        assert (large.patch.tables[name].values - rows.values).norm() < 0.02 * rows.values.norm()


def test_a_bias_outside_the_last_layer_counts_in_all_logits_and_in_a_sample(
    create_inputs, tmp_path
):
    tokenizer = tiny.tokenizer_for("roberta")
    sizes = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "ffn_dim")}
    config = tf.BartConfig(vocab_size=len(tokenizer), d_model=32, **sizes)
    stock = tf.BartForConditionalGeneration(config).eval()
    stock.final_logits_bias.normal_()
    inputs = create_inputs(tiny.save(stock, tokenizer, tmp_path), TEXTS, precision="fp32")
    examples, sampled_ids = (
        [inputs.task.apply_objective(inputs.data.texts[0])],
        torch.tensor([3, 9, 40]),
    )
    ids = torch.tensor([examples[0].ids])
    expected = stock(ids, labels=ids).logits.detach()
    with inputs.model.load_frozen_model().patched(Patch(), examples) as frozen:
        batch = frozen.create_batch(examples, [0])
        assert np.allclose(frozen.run(batch).logits.softmax(2), expected.softmax(2), atol=1e-5)
        with frozen.lm_head.restrict_vocabulary(sampled_ids):
            actual = frozen.run(batch).logits
    assert np.allclose(actual.softmax(2), expected[..., sampled_ids].softmax(2), atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_a_map_between_tables_that_are_read_in_parts_is_ridge_regression(seed):
    source, target = 3 + torch.randn(2, 5000, 6, generator=torch.Generator().manual_seed(seed))
    training_ids, query_ids = torch.arange(4500), torch.arange(4500, 5000)
    target = source + target
    unit = source[training_ids].var(0, correction=0).sum().item()
    ridge = Ridge(50 * unit).fit(source[training_ids], target[training_ids])
    actual = RowRegression(source.__getitem__, target.__getitem__, training_ids).fit(50)(query_ids)
    assert np.allclose(actual, ridge.predict(source[query_ids]), atol=1e-3)


def test_a_containers_limit_stops_a_step_before_it_starts(broken, tmp_path, monkeypatch):
    files = tmp_path / "unlimited", tmp_path / "limited", tmp_path / "absent"
    files[0].write_text("max\n")
    files[1].write_text("20000\n")
    monkeypatch.setattr(memory, "LIMIT_FILES", files)
    with pytest.raises(RepairError, match=r"spelling prior takes .* spell_prior.method=mean"):
        repair(broken, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert repair(broken, recipe="mean").rows_by_step["spell_prior"]


def test_widening_a_large_model_is_refused_if_only_16_bits_fit(
    create_inputs, tmp_path, monkeypatch
):
    broken = save_damaged_bf16_model("tied", tmp_path)
    stored = sum(it.nbytes for it in tiny.weights(broken).values())
    monkeypatch.setattr("embedding_repair.core.checkpoint.source.LARGE_MODEL_PARAMETERS", 0)
    monkeypatch.setattr(memory, "_get_main_memory", lambda: 1.5 * stored)
    narrow, wide = (create_inputs(broken, TEXTS, precision=it) for it in ("bf16", "fp32"))
    with narrow.model.load_frozen_model().patched(Patch(), narrow.data.texts) as frozen:
        assert frozen.precision == "bf16"
    with pytest.raises(RepairError, match="GB of memory"):
        predict_outputs(wide, Patch(), wide.data.texts)


def test_a_log_gets_whole_lines_of_progress(capsys, monkeypatch):
    monkeypatch.setattr(log, "LOG_INTERVAL_SECONDS", 0)
    assert list(log.track_progress("ab", "Polish")) == ["a", "b"]
    assert capsys.readouterr().err == "Polish: 0 of 2 ...\nPolish: 1 of 2 ...\n"
