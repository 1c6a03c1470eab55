"""What an export holds, and what writing one may never cost the user."""

import json
import os
import re
import shutil
from collections import namedtuple
from pathlib import Path

import pytest
import torch
import transformers as tf
from safetensors import SafetensorError

from embedding_repair import RepairError, pipeline, predict_file, repair, simulate_damage
from embedding_repair.core.checkpoint import contents
from embedding_repair.core.utils.files import write_atomically
from tests import tiny

MODEL_PARTS = {
    "README.md": "A model card",
    "LICENSE": "A licence",
    "source.spm": "",
    "additional_chat_templates/tools.jinja": "",
    "modules.json": json.dumps([{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}]),
    "1_Pooling/config.json": "{}",
    "2_Dense/model.safetensors": "",
    "preprocessor_config.json": json.dumps({"auto_map": {"AutoProcessor": "own.Processor"}}),
    "own.py": "from .helper import thing",
    "helper.py": "",
}
STRAYS = [
    *(".env", "train.csv", "train.py", "optimizer.pt", "training_args.bin", "vocab_notes.md"),
    *("consolidated.safetensors", "classifier.model", "1_Pooling/notes.txt"),
]
STRAY_FOLDERS = ["best/model.safetensors", "original/consolidated.00.pth", ".git/config"]


def write(path, content="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)


def test_an_export_holds_the_whole_model_and_lists_all_else(broken, tmp_path, capsys):
    source = shutil.copytree(broken, tmp_path / "source")
    own = {*map(str, tiny.files_in(source)), *MODEL_PARTS} - {"damage.json"}
    for name, content in (MODEL_PARTS | dict.fromkeys(STRAYS + STRAY_FOLDERS, "mine")).items():
        write(source / name, content)
    repair(source, out=tmp_path / "out")
    assert set(map(str, tiny.files_in(tmp_path / "out/model"))) == own
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert manifest["files_left_out"] == sorted(
        [*STRAYS, "best", "original", ".git", "damage.json"]
    )
    assert "Omitted from the repaired model: .env, " in capsys.readouterr().err


def test_every_tokenizer_file_that_transformers_reads_is_known():
    code = (file.read_text("utf-8") for file in Path(tf.__file__).parent.rglob("tokenization_*.py"))
    lists = re.findall(r"^VOCAB_FILES_NAMES = \{(.*?)\}", "".join(code), re.MULTILINE | re.DOTALL)
    names = set(re.findall(r': "([\w.-]+)"', "".join(lists)))
    assert len(names) > 20
    assert set(contents.match_names(names, contents.TOKENIZER_FILES)) == names


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mappings")
def test_no_file_of_a_pickled_export_is_ever_mapped(broken, tmp_path):
    source = shutil.copytree(broken, tmp_path / "source")
    torch.save(tiny.weights(source), source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    result = repair(source, out=tmp_path / "out")
    mapped = set(
        re.findall(rf"{tmp_path}/(\S*pytorch_model\.bin)", Path("/proc/self/maps").read_text())
    )
    assert mapped == {"source/pytorch_model.bin"}
    assert torch.equal(tiny.rows(repair(source)).values, tiny.rows(result).values)


@pytest.mark.parametrize(
    "mine", ["notes.md", "model/notes.md", "model/a/b/c.txt", "model/config.json"]
)
def test_overwrite_refuses_a_result_that_holds_anything_of_the_users(broken, tmp_path, mine):
    result = repair(broken, recipe="mean", out=tmp_path)
    write(tmp_path / mine)
    before = tiny.files_in(tmp_path)
    with pytest.raises(RepairError, match=re.escape(mine)):
        result.save(tmp_path, overwrite=True)
    assert tiny.files_in(tmp_path) == before


def test_overwrite_replaces_a_damaged_copy_only_while_it_is_all_ours(intact, tmp_path):
    simulate_damage(intact, tmp_path, share=0.1)
    zeroed = simulate_damage(intact, tmp_path, share=0.2, overwrite=True)
    assert json.loads((tmp_path / "damage.json").read_text())["zeroed"] == zeroed
    write(tmp_path / "my_labels.csv")
    with pytest.raises(RepairError, match=r"my_labels\.csv"):
        simulate_damage(intact, tmp_path, overwrite=True)


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_predict_overwrites_predictions_and_nothing_else(intact, test_file, tmp_path, suffix):
    out = tmp_path / f"out{suffix}"
    predict_file(intact, test_file, out, probabilities=True)
    first = out.read_bytes()
    predict_file(intact, test_file, out, overwrite=True)
    assert out.read_bytes() != first
    write(out, "id,text,labels\n1,mine,positive\n")
    with pytest.raises(RepairError, match="not a file of predictions"):
        predict_file(intact, test_file, out, overwrite=True)
    assert "mine" in out.read_text()


def during_the_work(monkeypatch, action):
    original = pipeline.create_initial_state

    def create_initial_state(*args):
        monkeypatch.undo()
        action()
        return original(*args)

    monkeypatch.setattr(pipeline, "create_initial_state", create_initial_state)


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_second_run_to_the_same_place_is_refused(broken, tmp_path, monkeypatch, overwrite):
    def second_run():
        with pytest.raises(RepairError, match="Another run is writing"):
            repair(broken, out=tmp_path / "out", overwrite=overwrite)

    during_the_work(monkeypatch, second_run)
    repair(broken, recipe="mean", out=tmp_path / "out", overwrite=overwrite)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_file_that_appears_during_the_work_costs_neither_side(broken, tmp_path, monkeypatch):
    during_the_work(monkeypatch, lambda: write(tmp_path / "out/notes.md"))
    with pytest.raises(RepairError, match="The new result is in"):
        repair(broken, recipe="mean", out=tmp_path / "out", overwrite=True)
    assert tiny.files_in(tmp_path / "out") == {Path("notes.md"): b"mine"}
    assert len(list(tmp_path.glob("finished-*/out/model/model.safetensors"))) == 1


def test_an_unusable_place_is_found_before_the_work(broken, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "create_initial_state", None)
    write(tmp_path / "file")
    for out in (tmp_path / "file/out", tmp_path / ("long" * 99)):
        with pytest.raises(RepairError, match="Cannot write to"):
            repair(broken, out=out)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    with pytest.raises(RepairError, match="disk is too full"):
        repair(broken, out=tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_a_disk_that_fills_is_an_os_error_whichever_library_writes(tmp_path):
    with (
        pytest.raises(OSError, match=r"No space left on device: .*out"),
        write_atomically(tmp_path / "out"),
    ):
        raise SafetensorError("Error while serializing: I/O error: No space left (os error 28)")


def test_an_interrupted_swap_puts_the_earlier_result_back(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    write(tmp_path / "out/old")
    monkeypatch.setattr(os, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt), write_atomically(tmp_path / "out") as draft:
        write(draft / "new")
    assert list(tiny.files_in(tmp_path)) == [Path("out/old")]
