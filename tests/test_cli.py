import json
import signal
import subprocess
import sys

import pytest

from embedding_repair import __version__, cli, detect
from tests import tiny


@pytest.fixture
def command(monkeypatch, capsys):
    """Run the command line; return its exit status, stdout and stderr."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["embedding-repair", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return run


def test_damage_detect_run_and_predict(command, intact, train_file, test_file, tmp_path):
    assert command("damage", intact, "--out", tmp_path / "bad", "--share", 0.3)[0] == 0
    zeroed = json.loads((tmp_path / "bad/damage.json").read_text())["zeroed"]
    broken = json.loads(command("detect", tmp_path / "bad", "--json")[1])["broken"]
    assert [row["id"] for row in broken] == [i for i in zeroed if i != 0]
    assert {"id": 2, "token": "[CLS]", "reason": "zero", "table": tiny.BERT_TABLE} in broken

    files = ["--train", train_file, "--test", test_file]
    status, _, said = command(
        "run", tmp_path / "bad", *files, "--out", tmp_path / "out", "-S", "polish.epochs=2"
    )
    assert status == 0
    assert all(line in said for line in ("before repair", "use no labels", "polish: repaired"))
    assert (
        command("predict", tmp_path / "out/model", test_file, "--out", tmp_path / "again.csv")[0]
        == 0
    )
    assert (tmp_path / "again.csv").read_bytes() == (tmp_path / "out/submission.csv").read_bytes()


def test_bad_input_is_one_message(command, broken, test_file, tmp_path):
    out = ["--out", tmp_path / "out"]
    for arguments, message in [
        (["run", tmp_path / "absent", *out], "does not exist"),
        (["run", broken, "--train", tmp_path / "absent.csv", *out], "absent.csv does not exist"),
        (["run", broken, "-S", "cv.seed=1", *out], "DVC pipeline"),
        (["run", broken, "--recipe", "best", *out], "no recipe 'best'"),
        (["predict", broken, test_file, "--out", test_file, "--overwrite"], "overlaps the input"),
        (["damage", broken, "--share", 40, *out], "from 0 to 1"),
    ]:
        exit_code, _, stderr = command(*arguments)
        assert exit_code == 2
        assert stderr.splitlines()[-1].startswith("error: ")
        assert message in stderr
    assert not any(tmp_path.iterdir())


def test_ctrl_c_is_one_line_and_leaves_nothing(command, broken, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("embedding_repair.pipeline.run_step", interrupt)
    status, _, said = command("run", broken, "--out", tmp_path / "out")
    assert (status, said.splitlines()[-1]) == (130, "Interrupted. Nothing is left half written.")
    assert not any(tmp_path.iterdir())


def test_help_loads_no_heavy_library():
    probe = (
        "import sys, embedding_repair.cli; print({'torch', 'numpy', 'pydantic'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", probe], text=True).strip() == "set()"


def test_a_kill_while_writing_leaves_the_earlier_result_whole(command, broken, tmp_path):
    out = tmp_path / "out"
    command("run", broken, "--out", out, "--recipe", "mean")
    before = tiny.files_in(out)
    dies_mid_export = (
        "import os; from embedding_repair import cli;"
        "from embedding_repair.export import weights;"
        "weights._overwrite_rows = lambda *_: os.kill(os.getpid(), 9); cli.main()"
    )
    arguments = ["run", broken, "--out", out, "--recipe", "substrings", "--overwrite"]
    assert (
        subprocess.run([sys.executable, "-c", dies_mid_export, *arguments]).returncode
        == -signal.SIGKILL
    )
    after = tiny.files_in(out)
    assert {name: after[name] for name in after if not name.parts[0].startswith(".")} == before
    assert command(*arguments)[0] == 0


def test_version_option(command):
    assert command("--version")[:2] == (0, f"embedding-repair {__version__}\n")


@pytest.mark.parametrize(
    ("arguments", "expected"), [(["-h"], "Exit codes"), (["run", "-h"], "params.yaml")]
)
def test_short_help_option(command, arguments, expected):
    exit_code, stdout, _ = command(*arguments)
    assert exit_code == 0
    assert expected in stdout


def test_detect_prints_summary_with_examples(command, broken):
    rows = detect(broken).broken
    exit_code, stdout, _ = command("detect", broken)
    summary, examples, hint = stdout.splitlines()
    assert exit_code == 0
    assert summary.startswith(f"{len(rows)} of ")
    assert examples.startswith(f"  zero: {rows[0].token!r} ({rows[0].id}), ")
    assert examples.endswith(f" and {len(rows) - 5} more")
    assert "--json" in hint


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_detect_check_fails_only_for_broken_rows(command, intact, broken, options):
    assert command("detect", intact, "--check", *options)[0] == 0
    exit_code, stdout, _ = command("detect", broken, "--check", *options)
    assert exit_code == 1
    assert "broken" in stdout


def test_run_ends_with_table_of_steps_that_ran(command, broken, train_file, tmp_path):
    out = tmp_path / "out"
    exit_code, _, stderr = command("run", broken, "--train", train_file, "--out", out, "--check")
    verdict = json.loads((out / "manifest.json").read_text())["verdict"]
    header, *rows = (line.split() for line in stderr.split("\n\n")[-2].splitlines())
    assert (exit_code, verdict["is_poor"]) == (0, False)
    assert header == ["step", "rows", verdict["measure"]]
    scores = {row[0]: float(row[-1]) for row in rows}
    assert scores == pytest.approx(verdict["scores"], abs=1e-3)
    assert "donor" not in stderr


def test_run_check_fails_for_poor_result(command, broken, tmp_path):
    train_file, out = tmp_path / "random.csv", tmp_path / "out"
    labels = json.loads((broken / "config.json").read_text())["id2label"].values()
    # Each text has every label, so no model can beat a constant prediction.
    rows = [f"the {'a ' * index}day,{label}" for index in range(30) for label in labels]
    train_file.write_text("\n".join(["text,label", *rows]))
    arguments = ["run", broken, "--train", train_file, "--out", out, "--recipe", "label-free"]
    exit_code, _, stderr = command(*arguments, "--check")
    assert exit_code == 1
    assert "still poor" in stderr
    assert (out / "model/config.json").exists()
    assert command(*arguments, "--overwrite")[0] == 0
