"""A stage that runs in the warm process behaves as if it ran by itself."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from stages.support import warm
from tests.project import ENVIRONMENT, ROOT, without_waiting

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or any(map(os.path.exists, warm.GPU_FILES)), reason="runs cold here"
)


@pytest.fixture
def start(tmp_path):
    """Starts a stage whose `main` has the given body."""
    shutil.copytree(ROOT / "stages", tmp_path / "stages")
    shutil.copy(ROOT / "params.yaml", tmp_path)

    def start(body, *arguments, **variables):
        header = "import os, sys, time\ndef main(params, *given):\n    "
        (tmp_path / "stages/trial.py").write_text(header + body)
        return subprocess.Popen(
            [sys.executable, "-B", "-m", "stages", "trial", *arguments],
            cwd=tmp_path,
            env=ENVIRONMENT | {"PYTHONDONTWRITEBYTECODE": "1"} | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    return start


def streams(stage):
    return tuple(map(without_waiting, stage.communicate()))


def test_it_has_torch_its_own_folder_and_the_latest_code(start, tmp_path):
    first = start("print('torch' in sys.modules, os.getcwd(), given)", "3")
    assert streams(first) == (f"True {tmp_path} ('3',)\n", "")
    second = start("sys.exit(7)")
    assert (streams(second), second.returncode) == (("", ""), 7)


def test_experiments_share_one_process_and_see_only_their_own_variables(start):
    body = "print(os.getppid(), os.environ.get('DVC_EXP_NAME'))"
    runs = [{"DVC_EXP_NAME": "first"}, {"DVC_EXP_NAME": "second"}, {}]
    seen = [streams(start(body, **variables))[0].split() for variables in runs]
    parents, names = zip(*seen, strict=True)
    assert names == ("first", "second", "None")
    assert len(set(parents)) == 1
    assert parents[0] != str(os.getpid())


@pytest.mark.parametrize(
    ("body", "message", "exit_code"),
    [
        ("1 / 0", "ZeroDivisionError", 1),
        ("raise OSError('no disk')", "error: no disk", 2),
        ("os.kill(os.getpid(), 9)", "the stage was killed", 1),
    ],
)
def test_every_failure_fails_the_stage(start, body, message, exit_code):
    stage = start(body)
    assert message in stage.communicate()[1]
    assert stage.returncode == exit_code


def test_ctrl_c_gives_one_line(start):
    stage = start("print('working', flush=True); time.sleep(60)")
    stage.stdout.readline()
    stage.send_signal(signal.SIGINT)
    assert streams(stage) == ("", "Interrupted. Nothing is left half written.\n")
    assert stage.returncode == 130


def test_killing_the_command_ends_the_work(start):
    stage = start("print(os.getpid(), flush=True); time.sleep(60); print('finished')")
    worker = int(stage.stdout.readline())
    stage.kill()
    # The pipe closes only once the worker has gone too.
    assert worker != stage.pid
    assert stage.communicate()[0] == ""
