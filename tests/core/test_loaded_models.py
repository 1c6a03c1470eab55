"""A loaded model keeps the files that transformers does not load."""

import json

import numpy as np
import pytest
import torch
import transformers as tf
from huggingface_hub import HfApi, constants

from embedding_repair import predict, repair, simulate_damage
from tests import tiny
from tests.core import test_hub
from tests.core.test_hub import server  # noqa: F401

MODULES = [
    {"type": f"sentence_transformers.models.{kind}", "path": path}
    for kind, path in [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
]
EMBEDDER_FILES = {
    "modules.json": json.dumps(MODULES),
    "1_Pooling/config.json": json.dumps({"pooling_mode_cls_token": True}),
    "sentence_bert_config.json": json.dumps({"max_seq_length": 32}),
    "README.md": "A model card",
}
DENSE_FILES = {
    "modules.json": json.dumps([*MODULES, {"type": "models.Dense", "path": "3_Dense"}]),
    "3_Dense/config.json": "{}",
    "3_Dense/model.safetensors": "Dense weights",
}
OTHER_FILES = {"LICENSE": "A licence", "train.csv": "Private", "best/config.json": "{}"}


def save_embedder(directory, files):
    tiny.save(*tiny.build(loader=tf.AutoModel), directory, max_shard_size="30KB")
    for name, content in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(content)
    return directory


def load_model(source, loader=tf.AutoModel):
    return (it.from_pretrained(source) for it in (loader, tf.AutoTokenizer))


def test_an_extended_embedder_keeps_its_pooling_and_normalization(tmp_path):
    model, tokenizer = load_model(save_embedder(tmp_path / "source", EMBEDDER_FILES))
    text = "ban walked kox"
    states = model(**tokenizer(text, return_tensors="pt")).last_hidden_state
    expected = torch.nn.functional.normalize(states[:, 0]).detach()
    tokenizer.add_tokens(["walkban"])
    repair(model, tokenizer=tokenizer, recipe="mean", out=tmp_path / "out")
    actual = predict(tmp_path / "out/model", [text], settings={"runtime.precision": "fp32"})
    assert np.allclose(actual, expected, atol=1e-5)
    assert len(tf.AutoTokenizer.from_pretrained(tmp_path / "out/model")) == len(tokenizer)


@pytest.mark.parametrize("loader", [tf.AutoModel, tf.AutoModelForSequenceClassification])
def test_only_files_that_apply_to_the_loaded_class_are_copied(loader, tmp_path):
    files = EMBEDDER_FILES | DENSE_FILES | OTHER_FILES
    model, tokenizer = load_model(save_embedder(tmp_path / "source", files), loader)
    simulate_damage(model, tmp_path / "out", tokenizer=tokenizer)
    saved = tiny.files_in(tiny.save(model, tokenizer, tmp_path / "saved"))
    actual = {
        name.as_posix(): content.decode()
        for name, content in tiny.files_in(tmp_path / "out").items()
        if name not in saved and name.name != "damage.json"
    }
    expected = EMBEDDER_FILES | DENSE_FILES if loader is tf.AutoModel else {}
    assert actual == expected | {"LICENSE": "A licence"}


def load_hub_model(revision=None):
    """Load a model whose snapshot holds only the files that transformers reads."""
    patterns = ["config.json", "model.safetensors", "tokenizer*"]
    snapshot = HfApi().snapshot_download("our/model", revision=revision, allow_patterns=patterns)
    model, tokenizer = load_model(snapshot, tf.AutoModelForSequenceClassification)
    model.name_or_path = "our/model"
    tokenizer.init_kwargs["vocab_file"] = revision and f"{snapshot}/vocab.txt"
    return model, tokenizer


@pytest.mark.parametrize("revision", [None, test_hub.COMMIT])
def test_files_are_fetched_from_the_hub_at_the_loaded_commit(server, revision, tmp_path):  # noqa: F811
    model, tokenizer = load_hub_model(revision)
    server.requests.clear()
    simulate_damage(model, tmp_path / "out", tokenizer=tokenizer)
    assert (tmp_path / "out/1_Pooling/config.json").is_file()
    assert all(test_hub.COMMIT in path and "safetensors" not in path for path in server.requests)


@pytest.mark.usefixtures("server")
def test_uncached_files_are_reported_when_offline(tmp_path, monkeypatch, capsys):
    model, tokenizer = load_hub_model()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    simulate_damage(model, tmp_path / "out", tokenizer=tokenizer)
    assert "Cannot get all the files of our/model" in capsys.readouterr().err


def test_a_deleted_source_is_reported_and_not_fetched(server, tmp_path, capsys):  # noqa: F811
    model, tokenizer = tiny.build()
    model.name_or_path = "our/model"
    simulate_damage(model, tmp_path / "out", tokenizer=tokenizer)
    assert "Cannot get all the files of our/model" in capsys.readouterr().err
    assert server.requests == []
