"""The project on other people's Pythons, torches and tokenizers."""

import io
import os
import sys
import tomllib
from pathlib import Path

import pytest
import sentencepiece
import torch
from packaging.requirements import Requirement

import embedding_repair
import start
from embedding_repair.core.config import RuntimeConfig
from embedding_repair.core.runtime import hardware, matmul
from embedding_repair.core.utils.errors import RepairError
from tests import tiny
from tests.runtime.test_runtime import needs_int8

AUTO, INT8 = RuntimeConfig(device="cpu"), RuntimeConfig(device="cpu", precision="int8")


def test_a_tokenizer_that_is_only_a_sentencepiece_model_loads(tmp_path):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(text for text, _ in tiny.sentences(300, 0)),
        model_writer=trained,
        vocab_size=80,
        pad_id=3,
        control_symbols=["[CLS]", "[SEP]", "[MASK]"],
        minloglevel=2,
    )
    model, _ = tiny.build("albert", vocab_size=80, embedding_size=16, pad_token_id=3)
    tiny.break_rows(model, [20, 41])
    model.save_pretrained(tmp_path)
    (tmp_path / "spiece.model").write_bytes(trained.getvalue())
    pieces = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    found = [(row.id, row.token) for row in embedding_repair.detect(tmp_path).broken]
    assert found == [(row, pieces.id_to_piece(row)) for row in (20, 41)]


@needs_int8
@pytest.mark.parametrize(
    ("version", "is_fast"), [("2.9.1+cu128", True), ("2.11.0", False), ("2.90.0", False)]
)
def test_auto_takes_the_fast_products_only_on_a_tested_torch(version, is_fast, monkeypatch):
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(hardware, "_read_cpu_info", lambda: "AuthenticAMD")
    assert hardware.choose_precision(AUTO) == ("int8" if is_fast else "fp32")
    assert hardware.should_use_onednn() == is_fast
    assert hardware.choose_precision(INT8) == "int8"


@needs_int8
@pytest.mark.parametrize("fault", ["gone", "wrong"])
def test_an_operator_that_has_changed_is_never_used(fault, monkeypatch):
    for space, name in (("onednn", "qlinear_pointwise"), ("mkldnn", "_linear_pointwise")):
        real = getattr(getattr(torch.ops, space), name)
        changed = None if fault == "gone" else lambda *given, real=real: 1.1 * real(*given)
        monkeypatch.setattr(getattr(torch.ops, space), name, changed)
    monkeypatch.setattr(hardware, "is_accurate", matmul.is_accurate.__wrapped__)
    monkeypatch.setattr(hardware, "_read_cpu_info", lambda: "AuthenticAMD")
    assert (hardware.choose_precision(AUTO), hardware.should_use_onednn()) == ("fp32", False)
    with pytest.raises(RepairError, match="int8 does not work with torch"):
        hardware.choose_precision(INT8)


def test_start_pins_what_the_library_leaves_open(tmp_path, monkeypatch):
    commands = []
    monkeypatch.setattr(start, "VENV", tmp_path)
    monkeypatch.setattr(start, "run", lambda *command: commands.append(command))
    start.install()
    (pip,) = [command for command in commands if "pip" in command]
    constraints = start.ROOT / pip[pip.index("-c") + 1]
    pins = dict(line.split("==") for line in constraints.read_text().splitlines()[1:])
    project = tomllib.loads((start.ROOT / "pyproject.toml").read_text())["project"]
    ranges = {it.name: it.specifier for it in map(Requirement, project["dependencies"])}
    assert all(pins[name] in ranges[name] for name in pins.keys() & ranges.keys())
    assert pins["torch"] == "2.13.0"
    assert all(version in ranges["torch"] for version in ("2.9.1", "2.14.1"))


def test_stages_get_the_venv_under_pyenvs_system_version(monkeypatch, capfd):
    pyenv = {"VERSION": "system", "ROOT": "/pyenv", "DIR": "/clone", "HOOK_PATH": "/pyenv/hooks"}
    for name, value in pyenv.items():
        monkeypatch.setenv(f"PYENV_{name}", value)
    monkeypatch.setenv("PATH", f"/pyenv/libexec:{os.environ['PATH']}")
    start.run(sys.executable, "-c", "from dvc.utils import fix_env; print(fix_env()['PATH'])")
    assert Path(capfd.readouterr().out.split(":")[0]) == start.PROGRAMS


def test_a_python_without_ensurepip_gets_one_line(tmp_path, monkeypatch):
    (tmp_path / "ensurepip.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(start, "run", None)
    with pytest.raises(SystemExit, match=r"cannot make a venv.*python3-venv"):
        start.make_venv()


@pytest.mark.parametrize("is_lost", [False, True])
def test_a_venv_keeps_its_own_python_unless_that_is_gone(is_lost, tmp_path, monkeypatch):
    commands, link = [], tmp_path / "python"
    link.symlink_to(tmp_path / "lost" if is_lost else sys.executable)
    monkeypatch.setattr(start, "PYTHON", link)
    monkeypatch.setattr(start, "run", lambda *command: commands.append(command))
    start.make_venv()
    assert commands[0][0] == (sys.executable if is_lost else str(link.resolve()))
    assert ("--clear" in commands[0]) == is_lost
