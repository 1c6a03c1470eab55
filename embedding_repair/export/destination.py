"""Writing to an output path without overwriting the user's files."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from embedding_repair.core.checkpoint.source import ModelSource
from embedding_repair.core.utils.errors import RepairError
from embedding_repair.core.utils.files import (
    TEMPORARY_PREFIX,
    annotate_disk_errors,
    digest_file,
    read_json,
)
from embedding_repair.export.replacement import list_contents, replace_output

# Given an existing path, returns why it is not an earlier result, or None if it is.
OwnershipCheck = Callable[[Path], str | None]


@contextmanager
def lock_output_path(
    target: Path, inputs: Sequence[Path], check_ownership: OwnershipCheck, *, overwrite: bool
) -> Iterator[Path]:
    """Lock `target`, and yield a temporary path that replaces it on success.

    Enter it before the work starts, so that an unusable path fails early.
    """
    resolved_path = target.resolve()
    for source in map(Path.resolve, inputs):
        if resolved_path.is_relative_to(source) or source.is_relative_to(resolved_path):
            raise RepairError(f"Cannot write to {target}: it overlaps the input {source}.")
    if Path.cwd().is_relative_to(resolved_path):
        raise RepairError(f"Cannot write to {target}: it contains the working directory.")
    with ExitStack() as stack:
        try:
            staging_parent = _choose_staging_parent(resolved_path)
            stack.enter_context(_acquire_lock(resolved_path, staging_parent))
            # Mode 0700, so that nobody else can read the result before it has its permissions.
            staging_directory = Path(tempfile.mkdtemp(prefix=TEMPORARY_PREFIX, dir=staging_parent))
        except Timeout as error:
            raise RepairError(
                f"Another run is writing to {target}. Choose another path."
            ) from error
        except OSError as error:
            raise RepairError(f"Cannot write to {target}: {error}") from error
        cleanup = stack.enter_context(ExitStack())
        cleanup.callback(shutil.rmtree, staging_directory, ignore_errors=True)
        if conflict := _find_conflict(resolved_path, check_ownership, overwrite):
            raise RepairError(f"{target} {conflict}")
        temporary_path = staging_directory / resolved_path.name
        with annotate_disk_errors(resolved_path):
            yield temporary_path
        try:
            # The user may have put something there while the work ran.
            if not (conflict := _find_conflict(resolved_path, check_ownership, overwrite)):
                replace_output(temporary_path, resolved_path)
        except OSError as error:
            conflict = f"could not be written: {error}."
        if conflict:
            cleanup.pop_all()
            raise RepairError(
                f"{target} {conflict} The new result is in {_keep_result(temporary_path)}."
            )


def build_ownership_check(record_name: str) -> OwnershipCheck:
    """Return the check for a directory whose JSON file `record_name` lists the `files` written."""

    def check_ownership(directory: Path) -> str | None:
        if not directory.is_dir():
            return "it is not a directory"
        digests: dict[str, str] = {}
        with suppress(OSError, RepairError, KeyError, TypeError, ValueError):
            digests = dict(read_json(directory / record_name)["files"])
        for name, path in _list_files(directory).items():
            if path.name == ".DS_Store" or (digests and name == record_name):
                continue
            if name not in digests or path.is_symlink():
                return f"it contains {name}, which this tool did not write"
            if digest_file(path) != digests[name]:
                return f"{name} has been changed since it was written"
        return None

    return check_ownership


def digest_directory(directory: Path) -> dict[str, str]:
    """Return the `files` record that `build_ownership_check` reads."""
    return {name: digest_file(path) for name, path in _list_files(directory).items()}


def _list_files(directory: Path) -> dict[str, Path]:
    paths = sorted(
        path for entry in list_contents(directory) for path in (entry, *entry.rglob("*"))
    )
    files = (path for path in paths if path.is_symlink() or not path.is_dir())
    return {path.relative_to(directory).as_posix(): path for path in files}


def _find_conflict(
    resolved_path: Path, check_ownership: OwnershipCheck, overwrite: bool
) -> str | None:
    if not resolved_path.exists():
        return None
    if reason := check_ownership(resolved_path):
        return f"is not only an earlier result: {reason}. Choose another path, or delete it."
    if not overwrite and (resolved_path.is_file() or list_contents(resolved_path)):
        return "already exists. Choose another path, or pass --overwrite."
    return None


def _choose_staging_parent(target: Path) -> Path:
    if target.is_dir():
        # It may be a mount point, and new files must inherit its group and default ACL.
        return target
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        return target.parent
    if not (target.is_file() and os.access(target, os.W_OK)):
        raise OSError("it is not a writable regular file.")
    return target.parent if os.access(target.parent, os.W_OK) else Path(tempfile.gettempdir())


def _keep_result(temporary_path: Path) -> Path:
    """Give its directory a visible name, since `.unfinished-*` directories are safe to delete."""
    directory = temporary_path.parent
    with suppress(OSError):
        directory = directory.rename(
            directory.with_name(directory.name.replace(TEMPORARY_PREFIX, "finished-"))
        )
    return directory / temporary_path.name


@contextmanager
def _acquire_lock(target: Path, staging_parent: Path) -> Iterator[None]:
    # A volume may be mounted under several names, so a lock inside it carries none.
    name = "" if staging_parent == target else target.name
    lock = staging_parent / f"{TEMPORARY_PREFIX}{name}.lock"
    with FileLock(lock, blocking=False):
        try:
            yield
        finally:
            # Windows removes it on release instead.
            if os.name != "nt":
                lock.unlink(missing_ok=True)


def check_disk_space(source: ModelSource, path: Path) -> None:
    """Raise unless the file system of `path` can hold a copy of the weights."""
    files = {tensor.file for tensor in source.list_tensors()}
    required = sum(file.stat().st_size for file in files)
    if (free := shutil.disk_usage(path).free) < required:
        raise RepairError(
            f"The disk is too full: the model needs {required / 1e6:,.0f} MB, and "
            f"{free / 1e6:,.0f} MB are free."
        )
