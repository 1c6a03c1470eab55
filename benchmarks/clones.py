"""Another commit's code, to be timed in the same run and the same environment."""

import subprocess
from pathlib import Path


def clone_revision(revision: str, directory: Path) -> Path:
    commit = subprocess.check_output(["git", "rev-parse", revision], text=True).strip()
    subprocess.run(["git", "clone", "--quiet", ".", directory], check=True)
    subprocess.run(
        ["git", "switch", "--quiet", "--create", "timed", commit], cwd=directory, check=True
    )
    return directory
