"""Atomic writes, JSON files and file digests."""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from embedding_repair.core.utils.errors import RepairError

TEMPORARY_PREFIX = ".unfinished-"


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and move it to `target` on success."""
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix=TEMPORARY_PREFIX, dir=target.parent
    ) as staging_directory:
        temporary_path, backup = (
            Path(staging_directory, target.name),
            Path(staging_directory, f"{target.name}.old"),
        )
        with annotate_disk_errors(target):
            yield temporary_path
        try:
            if target.is_dir():
                # A directory cannot be renamed over another one.
                target.rename(backup)
            temporary_path.replace(target)
        finally:
            if backup.exists() and not target.exists():
                backup.rename(target)


@contextmanager
def annotate_disk_errors(target: Path) -> Iterator[None]:
    """Add `target` to a write error, which safetensors and tokenizers report only as text."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(target)
        raise
    except Exception as error:
        if match := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(match[1]), os.strerror(int(match[1])), str(target)) from error
        raise


def write_json(path: Path, content: object, indent: int | None = 2) -> None:
    with write_atomically(path) as temporary_path:
        text = json.dumps(content, indent=indent, ensure_ascii=False, allow_nan=False)
        temporary_path.write_text(text + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise RepairError(f"{path} is not valid JSON: {error}") from error


def digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def join_digests(digests: Iterable[str]) -> str:
    return hashlib.sha256(b"".join(map(bytes.fromhex, digests))).hexdigest()


def digest_files(paths: Iterable[Path]) -> str:
    return join_digests(map(digest_file, paths))
