"""Checkpoints that transformers cannot load as they are stored."""

import json
import logging
import random

import pytest
import torch
import transformers as tf
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from embedding_repair import RepairError, apply_patch, detect, repair
from embedding_repair.core.checkpoint.architecture import build_meta_model
from embedding_repair.core.checkpoint.directory import open_source
from embedding_repair.core.checkpoint.patch import Patch
from embedding_repair.core.checkpoint.validation import validate_checkpoint
from embedding_repair.core.checkpoint.weights import StoredTensor
from embedding_repair.export import row_writer
from tests import tiny

BROKEN_IDS = list(range(40, 60))
WRAPPERS = ["_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"]


def save_model(directory, family="llama", loader=tf.AutoModelForCausalLM, **options):
    model, tokenizer = tiny.build(family, loader=loader, **options)
    tiny.break_rows(model, BROKEN_IDS)
    return tiny.save(model, tokenizer, directory)


def update_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def rewrite_weights(directory, transform, suffix=".safetensors", shard_count=1):
    state_dict = {key: it.clone() for key, it in transform(tiny.weights(directory)).items()}
    (directory / "model.safetensors").unlink()
    entry = "model.safetensors" if suffix == ".safetensors" else "pytorch_model.bin"
    weight_map = {
        key: entry if shard_count == 1 else f"shard-{index % shard_count}{suffix}"
        for index, key in enumerate(state_dict)
    }
    for name in set(weight_map.values()):
        shard = {key: it for key, it in state_dict.items() if weight_map[key] == name}
        (save_file if suffix == ".safetensors" else torch.save)(shard, directory / name)
    if shard_count > 1:
        index = {"metadata": {}, "weight_map": weight_map}
        (directory / f"{entry}.index.json").write_text(json.dumps(index))


def drop_keys(*parts):
    return lambda state: {key: it for key, it in state.items() if not any(p in key for p in parts)}


def add_wrappers(state_dict, seed):
    """Nest wrappers around the model, and put one around a random module of each key."""
    generator, wrapped = random.Random(seed), {}
    outer = [WRAPPERS[seed], *generator.choices(WRAPPERS, k=seed % 2)]
    for key, tensor in state_dict.items():
        parts = key.split(".")
        parts.insert(generator.randrange(len(parts)), generator.choice(WRAPPERS))
        wrapped[".".join(outer + parts)] = tensor
    return wrapped


def load_strictly(directory, loader=tf.AutoModelForCausalLM):
    model, report = loader.from_pretrained(directory, output_loading_info=True)
    assert not any(report.values())
    return model


def assert_same_weights(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def get_broken_ids(directory):
    return [row.id for row in detect(directory).broken]


@pytest.mark.parametrize(
    ("seed", "suffix", "shard_count"),
    [(0, ".safetensors", 1), (1, ".safetensors", 3), (2, ".bin", 1), (3, ".bin", 3)],
)
def test_wrapped_checkpoint_gets_the_repair_of_the_plain_one(seed, suffix, shard_count, tmp_path):
    plain, source = (save_model(tmp_path / it, tie_word_embeddings=True) for it in ("a", "b"))
    rewrite_weights(source, lambda state: add_wrappers(state, seed), suffix, shard_count)
    files, out = tiny.files_in(source), tmp_path / "out"
    result = repair(source, out=out)
    assert result.rows_by_step["output_prior"] == len(BROKEN_IDS)
    assert_same_weights(load_strictly(out / "model"), repair(plain).load_model())
    assert detect(out / "model").warnings == []
    for index in (out / "model").glob("*.index.json"):
        assert json.loads(index.read_text())["weight_map"].keys() == tiny.weights(plain).keys()
    apply_patch(source, out / "patch.safetensors", tmp_path / "applied")
    assert tiny.files_in(tmp_path / "applied") == tiny.files_in(out / "model")
    assert tiny.files_in(source) == files


def test_wrapper_is_reported_and_removed_when_no_row_is_broken(tmp_path):
    model, tokenizer = tiny.build()
    source = tiny.save(model, tokenizer, tmp_path)
    rewrite_weights(source, lambda state: {f"_orig_mod.{key}": it for key, it in state.items()})
    summary = detect(source).summarize()
    assert "_orig_mod." in summary
    assert "Nothing is broken" not in summary
    assert_same_weights(repair(source).load_model(), model)


def test_fine_tuned_export_has_no_wrapper(tmp_path):
    source = save_model(tmp_path / "source", "bert", tf.AutoModel)
    rewrite_weights(source, lambda state: add_wrappers(state, 0))
    settings = {"finetune.new_head": True, "finetune.layers": 1, "context_prior.enabled": False}
    repair(source, train=tiny.sentences(30, 0), out=tmp_path / "out", settings=settings)
    load_strictly(tmp_path / "out/model", tf.AutoModelForSequenceClassification)


def test_patch_that_names_a_wrapped_key_still_applies(tmp_path):
    source = save_model(tmp_path / "source")
    rewrite_weights(source, lambda state: {f"module.{key}": it for key, it in state.items()})
    rows = tiny.rows(repair(source, recipe="mean"))
    path, checkpoint = tmp_path / "patch.safetensors", open_source(source)
    Patch({"module.model.embed_tokens.weight": rows}).save(path, checkpoint)
    apply_patch(source, path, tmp_path / "out")
    embeddings = load_strictly(tmp_path / "out").get_input_embeddings()
    assert torch.equal(embeddings.weight[BROKEN_IDS], rows.values)


def test_custom_code_keeps_a_submodule_named_module(tmp_path):
    source = save_model(tmp_path / "source")
    keys = {f"module.{key}" for key in tiny.weights(source)}
    rewrite_weights(source, lambda it: {f"_orig_mod.module.{key}": it[key] for key in it})
    update_config(source, model_type="own", auto_map={"AutoModel": "own.Model"})
    repair(source, out=tmp_path / "out")
    assert load_file(tmp_path / "out/model/model.safetensors").keys() == keys


@pytest.mark.parametrize("has_resized_copy", [False, True])
@pytest.mark.parametrize("added_count", [0, 1])
def test_short_output_bias_is_extended(has_resized_copy, added_count, tmp_path):
    model, tokenizer = tiny.build("bert", loader=tf.AutoModelForMaskedLM)
    bias = model.cls.predictions.bias.data.normal_(-3, 0.1).clone()
    tokenizer.add_tokens(["<|turn|>"][:added_count], special_tokens=True)
    source, out = tiny.save(model, tokenizer, tmp_path / "source"), tmp_path / "out"
    biases = {"cls.predictions.bias": bias[:-5]}
    biases |= {"cls.predictions.decoder.bias": bias if has_resized_copy else bias[:-5]}
    rewrite_weights(source, lambda state: state | biases)
    assert "cls.predictions.bias missed a resize: it has 172 entries" in detect(source).summarize()
    result = repair(source, out=out)
    kept_count = len(bias) if has_resized_copy else len(bias) - 5
    bias_ids = [row.id for row in result.broken if row.table.endswith("bias")]
    assert bias_ids == list(range(kept_count, len(tokenizer)))
    head = load_strictly(out / "model", tf.AutoModelForMaskedLM).cls.predictions
    assert torch.equal(head.bias, head.decoder.bias)
    assert torch.equal(head.bias[:kept_count], bias[:kept_count])
    assert torch.allclose(head.bias, torch.full((len(tokenizer),), -3.0), atol=0.5)
    with result._inputs.model.load_frozen_model().patched(result.patch) as frozen:
        assert torch.equal(frozen.model.cls.predictions.bias, head.bias)
    apply_patch(source, out / "patch.safetensors", tmp_path / "applied")
    assert tiny.files_in(tmp_path / "applied") == tiny.files_in(out / "model")


def test_short_constant_bias_is_extended_with_zeros(tmp_path):
    sizes = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "ffn_dim")}
    tokenizer = tiny.tokenizer_for("roberta")
    config = tf.BartConfig(vocab_size=len(tokenizer), d_model=32, **sizes)
    source = tiny.save(tf.BartForConditionalGeneration(config), tokenizer, tmp_path)
    rewrite_weights(source, lambda state: state | {"final_logits_bias": torch.ones(1, 150)})
    expected = (torch.arange(len(tokenizer)) < 150).float()[None]
    assert torch.equal(repair(source).load_model().final_logits_bias, expected)


def test_pretraining_bias_grows_with_added_tokens(tmp_path):
    model, tokenizer = tiny.build("bert", loader=tf.AutoModelForPreTraining)
    tokenizer.add_tokens(["quiv"])
    repair(tiny.save(model, tokenizer, tmp_path / "source"), recipe="mean", out=tmp_path / "out")
    repaired = load_strictly(tmp_path / "out/model", tf.AutoModelForPreTraining)
    assert len(repaired.cls.predictions.bias) == len(tokenizer)


def replace_values(part, transform):
    return lambda state: {key: transform(it) if part in key else it for key, it in state.items()}


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (drop_keys("lm_head"), r"Missing: lm_head\.weight\. tie_word_embeddings is false"),
        (drop_keys("layers.1.mlp.up"), r"Missing: model\.layers\.1\.mlp\.up_proj\.weight\. "),
        (drop_keys("embed_tokens"), r"Missing: model\.embed_tokens\.weight\. "),
        (replace_values("", lambda _: torch.empty(0)), r"weight is \[0\] instead .* ZeRO-3"),
        (replace_values("mlp", lambda _: torch.empty(0)), r"down_proj\.weight is \[0\] .* ZeRO-3"),
        (replace_values("", lambda it: it.flatten()[:9]), "flat FSDP shard"),
        (lambda _: {"_fsdp_wrapped_module._flat_param": torch.ones(9)}, "_flat_param.* flat FSDP"),
        (replace_values("0.mlp.up", lambda it: it[:9]), r"up_proj\.weight is \[9, 32\] instead"),
        (replace_values("lm_head", lambda it: it[:100]), r"lm_head\.weight .* vocab_size"),
    ],
)
def test_unloadable_checkpoint_is_refused_with_its_cause(transform, message, tmp_path):
    source = save_model(tmp_path / "source")
    rewrite_weights(source, transform)
    with pytest.raises(RepairError, match=message):
        detect(source)
    with pytest.raises(RepairError, match=message):
        repair(source, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("part", ["", "mlp"])
def test_empty_tensors_of_custom_code_are_refused(part, tmp_path):
    rewrite_weights(save_model(tmp_path), replace_values(part, lambda _: torch.empty(0)))
    update_config(tmp_path, model_type="own")
    with pytest.raises(RepairError, match=r"empty tensors: .* ZeRO-3"):
        detect(tmp_path)


def test_missing_untied_head_is_refused_where_transformers_would_tie_it(tmp_path):
    tokenizer = tiny.tokenizer_for("xlm-roberta")
    config = tf.T5Config(vocab_size=len(tokenizer), d_model=16, d_ff=16, num_layers=1, num_heads=1)
    update_config(
        tiny.save(tf.T5ForConditionalGeneration(config), tokenizer, tmp_path),
        tie_word_embeddings=False,
    )
    with pytest.raises(RepairError, match=r"lm_head\.weight\. tie_word_embeddings is false"):
        detect(tmp_path)


def test_tie_flag_with_a_different_head_is_reported_and_both_are_kept(tmp_path):
    update_config(save_model(tmp_path), tie_word_embeddings=True)
    (warning,) = detect(tmp_path).warnings
    assert "tie_word_embeddings is true, but lm_head.weight differs" in warning
    repaired = repair(tmp_path).load_model()
    assert torch.equal(repaired.lm_head.weight, tiny.weights(tmp_path)["lm_head.weight"])


def test_tie_flag_that_is_true_by_default_is_reported(tmp_path):
    path = save_model(tmp_path, "gpt2", tie_word_embeddings=False) / "config.json"
    assert detect(tmp_path).warnings == []
    path.write_text(path.read_text().replace('"tie_word_embeddings": false,', ""))
    assert "tie_word_embeddings is true" in detect(tmp_path).summarize()


def test_config_that_transformers_rejects_is_refused(tmp_path):
    update_config(save_model(tmp_path, "bert", tf.AutoModel), num_attention_heads=5)
    with pytest.raises(RepairError, match=r"cannot build .* attention heads"):
        detect(tmp_path)


def test_experts_are_checked_after_fusion(tmp_path):
    source = save_model(tmp_path, "mixtral", num_local_experts=3, num_key_value_heads=2)
    assert detect(source).warnings == []
    rewrite_weights(source, drop_keys("layers.1.block_sparse_moe.experts.2.w1"))
    with pytest.raises(RepairError, match=r"layers\.1\.mlp\.experts\.gate_up_proj"):
        detect(source)


def test_export_is_checked(tmp_path, monkeypatch):
    model, tokenizer = tiny.build()
    tokenizer.add_tokens(["quiv"])
    source = tiny.save(model, tokenizer, tmp_path / "source")
    repair(source, recipe="mean", out=tmp_path / "good")
    monkeypatch.setattr(row_writer, "write_config", lambda *_: None)
    with pytest.raises(RepairError, match=r"The export of .*word_embeddings\.weight is \[178"):
        repair(source, recipe="mean", out=tmp_path / "out")
    with pytest.raises(RepairError, match="The export of"):
        apply_patch(source, tmp_path / "good/patch.safetensors", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["model.gguf", "", "with_config"])
def test_gguf_is_named(name, tmp_path):
    (tmp_path / "with_config").mkdir()
    (tmp_path / "with_config/config.json").write_text("{}")
    for directory in (tmp_path, tmp_path / "with_config"):
        (directory / "model.gguf").write_bytes(b"GGUF")
    with pytest.raises(RepairError, match=r"model\.gguf.* GGUF files are not supported"):
        detect(tmp_path / name)


def test_sharded_fsdp_directory_is_named(tmp_path):
    (tmp_path / "__0_0.distcp").touch()
    with pytest.raises(RepairError, match=r"__0_0\.distcp\. An FSDP shard"):
        detect(tmp_path)


def rename_to_legacy(state_dict):
    return {
        key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for key, tensor in state_dict.items()
    }


@pytest.mark.parametrize(
    ("loader", "transform", "architectures", "warning_count"),
    [
        (tf.AutoModelForSequenceClassification, rename_to_legacy, None, 0),
        (tf.AutoModel, drop_keys("pooler"), None, 0),
        (tf.AutoModel, dict, [], 0),
        (tf.AutoModelForPreTraining, dict, ["BertModel"], 0),
        (tf.AutoModelForPreTraining, dict, ["BertForMaskedLM"], 0),
        (tf.AutoModelForMaskedLM, dict, ["BertForPreTraining"], 0),
        (tf.AutoModelForSequenceClassification, dict, ["OwnClassifier"], 0),
        (tf.AutoModel, drop_keys("position_embeddings"), ["OwnModel"], 1),
        (tf.AutoModel, dict, ["BertForMaskedLM"], 1),
        (tf.AutoModel, drop_keys("pooler"), ["BertForSequenceClassification"], 1),
    ],
)
def test_usable_encoder_is_accepted(loader, transform, architectures, warning_count, tmp_path):
    source = save_model(tmp_path, "bert", loader)
    rewrite_weights(source, transform)
    update_config(source, **{} if architectures is None else {"architectures": architectures})
    damage = detect(source)
    assert ([row.id for row in damage.broken], len(damage.warnings)) == (BROKEN_IDS, warning_count)


def test_sentence_encoder_needs_no_lm_head(tmp_path):
    rewrite_weights(save_model(tmp_path), drop_keys("lm_head"))
    (tmp_path / "modules.json").write_text("[]")
    assert get_broken_ids(tmp_path) == BROKEN_IDS


def test_misshapen_head_is_accepted_only_if_it_is_replaced(tmp_path):
    save_model(tmp_path, "bert", tf.AutoModelForSequenceClassification)
    rewrite_weights(tmp_path, replace_values("classifier", lambda it: it[:2]))
    with pytest.raises(RepairError, match=r"classifier\.bias is \[2\] instead of \[3\]"):
        detect(tmp_path)
    assert validate_checkpoint(open_source(tmp_path), requires_head=False) == []


def test_quantized_layers_are_accepted_but_not_a_missing_head(tmp_path):
    def quantize(state_dict):
        packed = torch.ones(4, 4, dtype=torch.int32)
        layers = {key.replace("weight", "qweight"): packed for key in state_dict if "proj" in key}
        return drop_keys("proj")(state_dict) | layers

    rewrite_weights(save_model(tmp_path), quantize)
    assert get_broken_ids(tmp_path) == BROKEN_IDS
    rewrite_weights(tmp_path, drop_keys("lm_head"))
    with pytest.raises(RepairError, match=r"Missing: lm_head\.weight\. "):
        detect(tmp_path)


def test_meta_model_is_built_offline(tmp_path, monkeypatch):
    checkpoint, is_offline = open_source(save_model(tmp_path)), []
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    build_meta_model(checkpoint, lambda _: is_offline.append(constants.is_offline_mode()))
    assert (is_offline, constants.is_offline_mode()) == ([True], False)


def test_validation_reads_no_weights_and_leaves_the_process_alone(tmp_path, monkeypatch, capsys):
    # No other test has this config, so its report is not cached.
    checkpoint = open_source(save_model(tmp_path, num_hidden_layers=1))
    logger = logging.getLogger("transformers")
    monkeypatch.delattr(StoredTensor, "read")
    monkeypatch.setattr(logger, "level", logging.INFO)
    random_state, _ = torch.get_rng_state(), capsys.readouterr()
    assert validate_checkpoint(checkpoint) == []
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (logger.level, capsys.readouterr().err) == (logging.INFO, "")


def test_new_head_needs_no_lm_head(tmp_path):
    rewrite_weights(save_model(tmp_path), drop_keys("lm_head"))
    settings = {"finetune.new_head": True}
    assert detect(tmp_path, settings=settings).warnings == []
    result = repair(tmp_path, train=tiny.sentences(30, 0), settings=settings)
    assert result.load_model().score.out_features == len(tiny.CLASSES)
