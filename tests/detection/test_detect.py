import json
import random

import pytest
import torch
import transformers as tf

from embedding_repair import RepairError, detect, repair
from embedding_repair.core.checkpoint import faults
from embedding_repair.core.checkpoint.chunks import compute_row_norms
from embedding_repair.core.config import DetectionConfig
from embedding_repair.detection.scale import find_healthy_norm
from tests import tiny


def healthy(seed=0):
    return 0.05 * torch.randn(400, 64, generator=torch.Generator().manual_seed(seed))


def find_faults(matrix):
    """In a model whose other weights suggest rows a little longer than the healthy ones."""
    typical = find_healthy_norm(compute_row_norms(matrix), expected=0.6)
    return faults.find_faults(matrix, compute_row_norms(matrix), typical, DetectionConfig())


def found(model, **settings):
    return {row.id: row.reason for row in detect(model, settings=settings).broken}


FAULTS = [
    ("zero", lambda rows: rows * 0),
    ("near zero", lambda rows: rows * 1e-21),
    ("near zero", lambda rows: rows * 1e-3),
    ("not finite", lambda rows: rows.index_fill(1, torch.tensor([5]), torch.nan)),
    ("not finite", lambda rows: rows.index_fill(1, torch.tensor([5]), -torch.inf)),
    ("shrunk", lambda rows: rows * 0.05),
    ("exploded", lambda rows: rows * 10),
    ("exploded", lambda rows: rows * 100),
    ("exploded", lambda rows: rows * 1e30),
    ("identical", lambda rows: rows[0].expand_as(rows)),
    ("identical", lambda rows: rows[0] + 3e-5 * rows),
    ("partly zeroed", lambda rows: rows.index_fill(1, torch.arange(16), 0)),
]


@pytest.mark.parametrize(("reason", "spoil"), FAULTS)
@pytest.mark.parametrize("count", [20, 80, 160, 280, 380])
def test_each_fault_is_found_however_common(reason, spoil, count):
    for seed in range(3):
        matrix, ids = healthy(seed), random.Random(seed).sample(range(400), count)
        matrix[ids] = spoil(matrix[ids])
        assert find_faults(matrix) == dict.fromkeys(ids, reason)


def test_unusual_healthy_rows_are_left_alone():
    matrix = healthy()
    matrix[3] = -matrix[3].abs()
    matrix[10:110] = matrix[10] + 0.1 * matrix[110:210]  # Like BERT's [unused] rows.
    assert find_faults(matrix) == {}
    assert find_faults(healthy() * (healthy(1) > 0)) == {}


def test_a_token_whose_row_was_copied_to_new_ones_is_not_broken():
    matrix = healthy()
    matrix[390:] = matrix[7]
    assert find_faults(matrix) == dict.fromkeys(range(390, 400), "identical")


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "gpt2"])
def test_healthy_models_report_nothing(family, tmp_path):
    assert found(tiny.save(*tiny.build(family), tmp_path)) == {}


def test_zero_padding_and_rows_past_the_tokenizer_are_not_damage(tmp_path):
    model, tokenizer = tiny.build(vocab_size=256)
    tiny.break_rows(model, [tokenizer.pad_token_id, 40, *range(len(tokenizer), 256)])
    assert found(tiny.save(model, tokenizer, tmp_path)) == {40: "zero"}


def test_rows_added_by_a_resize(tmp_path):
    model, tokenizer = tiny.build()
    size = len(tokenizer)
    tokenizer.add_tokens([f"new{number}" for number in range(9)])
    model.resize_token_embeddings(len(tokenizer))
    assert found(tiny.save(model, tokenizer, tmp_path)) == dict.fromkeys(
        range(size, size + 9), "identical"
    )


def test_named_tokens(intact):
    hurt = tiny.tokenizer_for("bert").convert_tokens_to_ids("hurt")
    assert found(intact, **{"detect.tokens": ["hurt"], "detect.ids": [9]}) == {
        9: "named",
        hurt: "named",
    }
    with pytest.raises(RepairError, match="'hurtful' is not a token"):
        found(intact, **{"detect.tokens": ["hurtful"]})


def test_a_tokenizer_larger_than_the_matrix(tmp_path):
    with pytest.raises(RepairError, match="only 50 rows"):
        detect(tiny.save(*tiny.build(vocab_size=50), tmp_path))


def test_non_finite_weights_elsewhere(tmp_path):
    model, tokenizer = tiny.build()
    model.classifier.weight.data[1, 2] = torch.nan
    with pytest.raises(RepairError, match=r"classifier\.weight .* NaN"):
        detect(tiny.save(model, tokenizer, tmp_path))


@pytest.mark.parametrize(
    ("remove", "message"),
    [
        ("config.json", "no config.json"),
        ("model.safetensors", "no weights"),
        ("tokenizer*", "no tokenizer"),
        ("tokenizer.json", "no vocabulary"),
    ],
)
def test_an_incomplete_folder(remove, message, tmp_path):
    tiny.save(*tiny.build(), tmp_path)
    for file in tmp_path.glob(remove):
        file.unlink()
    with pytest.raises(RepairError, match=message):
        detect(tmp_path)


def test_a_cut_off_weights_file(tmp_path):
    file = tiny.save(*tiny.build(), tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(RepairError, match="truncated or corrupt"):
        detect(tmp_path)


def test_a_shard_outside_the_folder_is_refused(tmp_path):
    folder = tiny.save(*tiny.build(), tmp_path / "model")
    (folder / "model.safetensors").rename(tmp_path / "outside.safetensors")
    index = {"weight_map": {"classifier.bias": "../outside.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(RepairError, match="not in the same directory"):
        detect(folder)


def test_a_matrix_with_an_unusual_name_is_found(tmp_path):
    config = tf.CTRLConfig(vocab_size=256, n_embd=32, dff=256, n_layer=1, n_head=2, n_positions=40)
    model = tf.CTRLModel(config)
    tiny.break_rows(model, [12])
    assert found(tiny.save(model, tiny.tokenizer_for("gpt2"), tmp_path)) == {12: "zero"}


def t5(**options):
    tokenizer = tiny.tokenizer_for("xlm-roberta")
    sizes = {"d_model": 256, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    config = tf.T5Config(vocab_size=len(tokenizer), initializer_factor=10.0, **sizes, **options)
    torch.manual_seed(0)
    return tf.T5ForConditionalGeneration(config), tokenizer


@pytest.mark.parametrize("build", [tiny.build, t5, lambda: tiny.build("llama")])
@pytest.mark.parametrize("factor", [1e-3, 10, 1e3])
@pytest.mark.parametrize("share", [0.2, 0.95])
def test_the_models_other_weights_show_which_rows_are_healthy(build, factor, share, tmp_path):
    model, tokenizer = build()
    ids = random.Random(0).sample(range(5, len(tokenizer)), int(share * len(tokenizer)))
    model.get_input_embeddings().weight.data[ids] *= factor
    assert set(found(tiny.save(model, tokenizer, tmp_path))) == set(ids)


def test_where_they_cannot_show_it_the_user_is_asked(tmp_path):
    model, tokenizer = tiny.build()
    matrix = model.get_input_embeddings().weight.data
    matrix[:100] *= 1000
    matrix[100:] /= 100
    source = tiny.save(model, tokenizer, tmp_path / "source")
    with pytest.raises(RepairError, match=r"Cannot tell which rows .* detect\.typical_norm"):
        repair(source, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
    settings = {"detect.typical_norm": float(matrix[1].norm())}
    assert set(found(source, **settings)) == set(range(100, len(matrix)))


@pytest.mark.parametrize("part", ["encoder", "decoder"])
@pytest.mark.parametrize("decoder_size", [177, 300])
def test_each_part_of_a_model_has_its_own_table(part, decoder_size, tmp_path):
    encoder, tokenizer = tiny.build(loader=tf.AutoModel)
    options = {"vocab_size": decoder_size, "add_cross_attention": True, "is_decoder": True}
    decoder, _ = tiny.build("gpt2", loader=tf.AutoModelForCausalLM, **options)
    model, ids = tf.EncoderDecoderModel(encoder=encoder, decoder=decoder), list(range(40, 60))
    tiny.break_rows(getattr(model, part), ids)
    source = tiny.save(model, tokenizer, tmp_path / "source")
    result = repair(source, out=tmp_path / "out")
    assert [(row.table.partition(".")[0], row.id) for row in result.broken] == [
        (part, i) for i in ids
    ]
    assert tiny.changed_rows(source, tmp_path / "out/model") == {result.broken[0].table: ids}
    assert found(tmp_path / "out/model") == {}


def test_a_stored_copy_that_differs_is_checked_by_itself(tmp_path):
    source, name = tiny.save(*t5(), tmp_path), "decoder.embed_tokens.weight"
    zeroed = torch.tensor([9])
    tiny.edit_weights(
        source, lambda it: it.update({name: it["shared.weight"].index_fill(0, zeroed, 0)})
    )
    assert [(row.table, row.id) for row in detect(source).broken] == [(name, 9)]


def test_a_mask_may_hold_minus_infinity_and_a_weight_may_not(tmp_path):
    source, infinity = tiny.save(*tiny.build(), tmp_path), torch.tensor(-torch.inf)
    tiny.edit_weights(source, lambda tensors: tensors.update({"attention.masked_bias": infinity}))
    assert found(source) == {}
    tiny.edit_weights(source, lambda tensors: tensors["classifier.bias"][:1].copy_(infinity))
    with pytest.raises(RepairError, match=r"classifier\.bias"):
        detect(source)


@pytest.mark.parametrize("size", [100, 256])
def test_a_vocab_size_that_disagrees_with_the_table(size, tmp_path):
    file = tiny.save(*tiny.build(), tmp_path) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"vocab_size": size}))
    with pytest.raises(RepairError, match=f"177 rows, but the vocab_size .* requires {size}"):
        detect(tmp_path)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "best.pt"])
def test_a_training_checkpoint(name, tmp_path):
    tiny.save(*tiny.build(), tmp_path)
    torch.save({"model_state_dict": tiny.weights(tmp_path), "epoch": 3}, tmp_path / name)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(RepairError, match=r"training checkpoint.* load_state_dict"):
        detect(tmp_path)


def test_an_adapter_folder(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(RepairError, match=r"contains an adapter.* merge_and_unload"):
        detect(tmp_path)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickle_that_is_cut_anywhere(is_zip, tmp_path):
    file = tiny.save(*tiny.build(), tmp_path) / "pytorch_model.bin"
    torch.save(tiny.weights(tmp_path), file, _use_new_zipfile_serialization=is_zip)
    (tmp_path / "model.safetensors").unlink()
    whole = file.read_bytes()
    for length in [0, 1, 30, 200, *random.Random(0).sample(range(len(whole)), 8)]:
        file.write_bytes(whole[:length])
        with pytest.raises(RepairError, match="corrupt"):
            detect(tmp_path)


@pytest.mark.parametrize("seed", range(5))
def test_near_copies_are_found_whole(seed):
    matrix = healthy(seed)
    matrix[300:] = matrix[300] + 2e-3 * matrix[:100]
    assert find_faults(matrix) == dict.fromkeys(range(300, 400), "identical")
