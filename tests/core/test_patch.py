"""A patch applies to the model that it was made for, intact, or is refused."""

import json
import random
import shutil

import pytest
import torch
import transformers as tf

from embedding_repair import RepairError, apply_patch, repair
from embedding_repair.core.checkpoint.directory import open_source
from embedding_repair.core.checkpoint.patch import Patch, Rows
from tests import tiny

ADDED_TOKENS = ["walkban", "hurtkox"]


@pytest.fixture(scope="module")
def target(broken):
    return open_source(broken)


@pytest.fixture
def patch_path(target, tmp_path):
    values = torch.randn(3, 32, generator=torch.Generator().manual_seed(0))
    tables = {tiny.BERT_TABLE: Rows(torch.tensor([7, 8, 9]), values)}
    weights = {"classifier.bias": torch.ones(3, dtype=torch.bfloat16)}
    Patch(tables, weights, {"names": ["né", "oui"]}).save(tmp_path / "patch.safetensors", target)
    return tmp_path / "patch.safetensors"


def save_with_tokens(directory, added_tokens):
    model, tokenizer = tiny.build()
    tokenizer.add_tokens(added_tokens)
    return tiny.save(model, tokenizer, directory)


@pytest.mark.parametrize(
    ("added_tokens", "message"),
    [
        (ADDED_TOKENS[::-1], "both have 179 tokens, but the tokens or their ids differ"),
        (["walkban", "other"], "the tokens or their ids differ"),
        (ADDED_TOKENS[:1], "expected 179 tokens, got 178"),
    ],
)
def test_apply_refuses_another_tokenizer(added_tokens, message, tmp_path):
    repair(save_with_tokens(tmp_path / "source", ADDED_TOKENS), recipe="mean", out=tmp_path / "out")
    other = save_with_tokens(tmp_path / "other", added_tokens)
    with pytest.raises(RepairError, match=f"another tokenizer .*{message}"):
        apply_patch(other, tmp_path / "out/patch.safetensors", tmp_path / "applied")
    assert not (tmp_path / "applied").exists()


def test_vocabulary_fingerprint_is_independent_of_the_file_format(broken, target, tmp_path):
    vocabulary = target.vocabulary
    directory = shutil.copytree(broken, tmp_path / "model")
    (directory / "tokenizer.json").unlink()
    (directory / "vocab.txt").write_text("\n".join(vocabulary.tokens))
    assert open_source(directory).vocabulary.fingerprint == vocabulary.fingerprint
    tf.AutoTokenizer.from_pretrained(directory, model_max_length=9).save_pretrained(directory)
    assert open_source(directory).vocabulary.fingerprint == vocabulary.fingerprint


def test_load_and_save_reproduce_the_bytes_without_loading_a_tokenizer(
    patch_path, target, tmp_path, monkeypatch
):
    monkeypatch.setattr(tf.AutoTokenizer, "from_pretrained", None)
    Patch.load(patch_path, target).save(tmp_path / "copy", target)
    assert (tmp_path / "copy").read_bytes() == patch_path.read_bytes()


def test_every_flipped_bit_is_refused(patch_path, target):
    content, generator = patch_path.read_bytes(), random.Random(0)
    for index in range(len(content)):
        corrupt = bytearray(content)
        corrupt[index] ^= 1 << generator.randrange(8)
        patch_path.write_bytes(corrupt)
        with pytest.raises(RepairError, match=r"corrupt|not a row patch|Upgrade"):
            Patch.load(patch_path, target)


@pytest.mark.parametrize("lost_bytes", [1, 128, 500])
def test_a_truncated_or_zeroed_tail_is_named(patch_path, target, lost_bytes):
    remainder = patch_path.read_bytes()[:-lost_bytes]
    for content, message in (remainder, "truncated"), (remainder + bytes(lost_bytes), "corrupt"):
        patch_path.write_bytes(content)
        with pytest.raises(RepairError, match=message):
            Patch.load(patch_path, target)


def test_a_corrupt_version_number_does_not_disable_the_checksum(patch_path, target):
    old, new = (json.dumps(f'"format_version": {it}')[1:-1].encode() for it in (3, 2))
    patch_path.write_bytes(patch_path.read_bytes().replace(old, new))
    with pytest.raises(RepairError, match="checksum does not match"):
        Patch.load(patch_path, target)
