#!/usr/bin/env python3
"""Set up the environment if need be, then run one of the project's jobs.

python3 start.py                  run the pipeline
python3 start.py competition      switch to the Broken BERT competition, and run it
python3 start.py gap [OPTION...]  run the three GAP pronoun systems and their ensemble
python3 start.py use PRESET...    write presets into params.yaml
python3 start.py ablate [NAME...] run published recipes as experiments
python3 start.py ui [OPTION...]   open the MLflow UI
python3 start.py test [OPTION...] run the tests
python3 start.py setup            only set up
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PROGRAMS = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = PROGRAMS / "python"
CONSTRAINTS = "constraints.in"
ACTIVATE = r".venv\Scripts\activate" if os.name == "nt" else "source .venv/bin/activate"
REPRO = ["dvc", "repro"]
# pip would use one core, and compile the libraries' own tests too.
COMPILE = """
import compileall, re, sysconfig
tests = re.compile(r"site-packages.*[/\\\\]tests[/\\\\]")
compileall.compile_dir(sysconfig.get_path("purelib"), rx=tests, quiet=2, workers=0)
"""


def run(*command: str) -> None:
    # Where these are set, DVC takes the head of PATH for pyenv's own and cuts it off. Under
    # pyenv's `system` version that is .venv, and the stages would get another Python.
    inherited = {k: v for k, v in os.environ.items() if k not in ("PYENV_DIR", "PYENV_HOOK_PATH")}
    path = f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}"
    code = subprocess.call(command, cwd=ROOT, env={**inherited, "PATH": path})
    if code:
        sys.exit(code)


def make_venv() -> None:
    """Create .venv, or complete one that is half made or was moved."""
    # venv never replaces the link, so only the Python behind it can renew the rest.
    base = PYTHON.resolve() if PYTHON.is_symlink() and PYTHON.exists() else Path(sys.executable)
    if subprocess.run([base, "-c", "import ensurepip, venv"], capture_output=True).returncode:
        sys.exit(f"{base} cannot make a venv. On Debian or Ubuntu, install python3-venv.")
    has_lost_python = PYTHON.is_symlink() and not PYTHON.exists()
    run(str(base), "-m", "venv", *(["--clear"] if has_lost_python else []), str(VENV))


def install() -> None:
    # An editable install records its folder, so a moved clone needs a new one.
    recipe = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", CONSTRAINTS))
    wanted, stamp = hashlib.sha256(recipe + bytes(ROOT)).hexdigest(), VENV / "installed"
    if stamp.exists() and stamp.read_text() == wanted and shutil.which("python", path=PROGRAMS):
        return
    print("Installing into .venv, which takes a few minutes.", flush=True)
    make_venv()
    pip = [str(PYTHON), "-m", "pip", "install", "--quiet", "--no-compile"]
    run(*pip, "-c", CONSTRAINTS, "-e", ".[pipeline,dev]")
    run(str(PYTHON), "-W", "ignore", "-c", COMPILE)
    stamp.write_text(wanted)


def ensure_repository() -> None:
    """DVC needs a git repository with a commit, which a zip download lacks."""
    if not (ROOT / ".git").exists():
        author = ["-c", "user.name=embedding-repair", "-c", "user.email=start@localhost"]
        run("git", "init", "--quiet", "--initial-branch=main")
        run("git", "add", "--all")
        run("git", *author, "commit", "--quiet", "--message=Start from the download")


def main() -> None:
    job, *rest = sys.argv[1:] or ["run"]
    jobs = {
        "run": [[*REPRO, *rest]],
        "competition": [["tools.presets", "competition"], REPRO],
        "gap": [["tools.gap", *rest]],
        "use": [["tools.presets", *rest]],
        "ablate": [["tools.ablate", *rest]],
        "ui": [["tools.ui", *rest]],
        "test": [["pytest", *rest]],
        "setup": [],
    }
    if job not in jobs:
        sys.exit(__doc__)
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("This project needs Python 3.11 or later.")
    if not shutil.which("git"):
        sys.exit("This project needs git.")
    ensure_repository()
    install()
    for command in jobs[job]:
        run(str(PYTHON), "-m", *command)
    if job in ("run", "competition", "setup"):
        print(f"\nFor plain `dvc` and `embedding-repair` commands, first run: {ACTIVATE}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
