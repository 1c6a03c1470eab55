"""A copy of this project in a git repository of its own, driven as a user would drive it."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from ruamel.yaml import YAML

ROOT = Path(__file__).parent.parent
PIPELINE = ROOT / "dvc.yaml"
PARTS = [
    "embedding_repair",
    "stages",
    "tools",
    ".dvc",
    ".dvcignore",
    ".gitignore",
    "dvc.yaml",
    "params.yaml",
]
IDENTITY = {
    f"GIT_{role}_{field}": "test" for role in ("AUTHOR", "COMMITTER") for field in ("NAME", "EMAIL")
}

# Those that differ between tests would each get a warm process, and a user's Python keeps bytecode.
ENVIRONMENT = {
    key: value
    for key, value in os.environ.items()
    if not key.startswith(("PYTEST_", "PYTHONDONTWRITEBYTECODE"))
}


def without_waiting(output):
    """The lines that break a silence depend on the machine's speed."""
    return re.sub(r"(?m)^.* \.\.\.\n", "", output)


class Project:
    def __init__(self, folder):
        self.folder = folder
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.environment = {**ENVIRONMENT, **IDENTITY, "PATH": path}

    @classmethod
    def create(cls, folder, model, *, tracks_code=False, **files):
        """Two folds, on the user's own git-ignored model and files.

        DVC spends much of its time on the stages' code, which few tests edit.
        """
        skipped = shutil.ignore_patterns("__pycache__", "cache", "tmp", "config.local")
        (folder / "data").mkdir(parents=True)
        for part in PARTS:
            if (ROOT / part).is_dir():
                shutil.copytree(ROOT / part, folder / part, ignore=skipped)
            else:
                shutil.copy(ROOT / part, folder)
        shutil.copytree(model, folder / "data/model")
        for role, file in files.items():
            shutil.copy(file, folder / f"data/{role}.csv")
        if not tracks_code:
            lean = re.sub(r"\b(stages|embedding_repair)/[\w./]+,?", "", PIPELINE.read_text())
            (folder / PIPELINE.name).write_text(lean)
        project = cls(folder)
        project.set("model", source="data/model")
        project.set("data", **{role: f"data/{role}.csv" for role in files})
        project.set("cv", folds=[0, 1])
        project.run("git", "init", "--initial-branch=main")
        project.commit()
        return project

    def clone(self, folder):
        self.run("git", "clone", ".", folder)
        shutil.copytree(self.folder / "data", folder / "data")
        return Project(folder)

    def set(self, section, **values):
        yaml = YAML()
        params = yaml.load(self.folder / "params.yaml")
        params[section].update(values)
        yaml.dump(params, self.folder / "params.yaml")

    def run(self, *command, succeeds=True, **environment):
        result = subprocess.run(
            command,
            cwd=self.folder,
            env=self.environment | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert (result.returncode == 0) == succeeds, result.stdout
        return without_waiting(result.stdout)

    def stages_run(self, *arguments, **environment):
        """Run dvc, and return the stages that it computed."""
        output = self.run("dvc", *arguments, **environment)
        return set(re.findall(r"Running stage '([\w@]+)'", output))

    def stages(self):
        stages = YAML(typ="safe").load(PIPELINE)["stages"]
        return {name: entry.get("do", entry) for name, entry in stages.items()}

    def trace(self):
        """Run each cached stage again, and return the files and settings that it read."""
        cached = [name for name, stage in self.stages().items() if "always_changed" not in stage]
        self.run("python", "-P", ROOT / "tests/trace.py", *cached)
        return {name: self.json(f".local/{name}.reads") for name in cached}

    def commit(self):
        self.run("git", "add", "--all")
        self.run("git", "commit", "--allow-empty", "--message=Save")

    def text(self, name):
        return (self.folder / name).read_text(encoding="utf-8")

    def json(self, name):
        return json.loads(self.text(name))
