"""Moving a finished result to an output path that may exist, and may be a mount point."""

import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from embedding_repair.core.utils.files import TEMPORARY_PREFIX

ACL_ATTRIBUTES = {"system.posix_acl_access", "system.posix_acl_default", "system.nfs4_acl"}
SYSTEM_ENTRIES = (".DS_Store", "lost+found")


def list_contents(directory: Path) -> list[Path]:
    """Return its entries, except those of the operating system and our temporary ones."""
    paths = sorted(path for path in directory.iterdir() if path.name not in SYSTEM_ENTRIES)
    return [path for path in paths if not path.name.startswith(TEMPORARY_PREFIX)]


def replace_output(temporary_path: Path, target: Path) -> None:
    """Move `temporary_path` to `target`, which keeps its permissions. A failure changes neither.

    The previous content may be left beside `temporary_path`, for the caller to delete.
    """
    backup = temporary_path.with_name(f"previous-{temporary_path.name}")
    if target.is_dir():
        _replace_contents(temporary_path, target, backup)
    elif target.exists():
        _replace_file(temporary_path, target, backup)
    else:
        temporary_path.replace(target)


def _replace_contents(temporary_path: Path, target: Path, backup: Path) -> None:
    for path in sorted(temporary_path.rglob("*"), reverse=True):
        # Some paths are new, and only root may give a file to another user.
        with suppress(OSError):
            _copy_permissions(target / path.relative_to(temporary_path), path)
    backup.mkdir()
    # The manifest or config moves out first and in last, so a partial result never has one.
    old_paths, new_paths = (
        sorted(list_contents(directory), key=lambda path: path.suffix == ".json")
        for directory in (target, temporary_path)
    )
    moves = [(path, backup / path.name) for path in reversed(old_paths)]
    moves += [(path, target / path.name) for path in new_paths]
    started_moves = []
    try:
        for source, destination in moves:
            started_moves.append((source, destination))
            source.replace(destination)
    except BaseException:
        for source, destination in reversed(started_moves):
            if not source.exists():
                destination.replace(source)
        raise


def _replace_file(temporary_path: Path, target: Path, backup: Path) -> None:
    # Python can copy an ACL only on Linux.
    if sys.platform == "linux":
        with suppress(OSError):
            _copy_permissions(target, temporary_path)
            temporary_path.replace(target)
            return
    # Writing in place is not atomic, but works for a bind mount and in a read-only directory.
    shutil.copyfile(target, backup)
    try:
        shutil.copyfile(temporary_path, target)
    except BaseException:
        shutil.copyfile(backup, target)
        raise


def _copy_permissions(source: Path, destination: Path) -> None:
    """Copy the mode, ACL, group and owner, in order of the privilege that each needs."""
    status = source.stat()
    destination.chmod(status.st_mode)
    if sys.platform == "linux":
        for name in ACL_ATTRIBUTES.intersection(os.listxattr(destination)):
            os.removexattr(destination, name)
        for name in ACL_ATTRIBUTES.intersection(os.listxattr(source)):
            os.setxattr(destination, name, os.getxattr(source, name))
    if sys.platform != "win32":
        os.chown(destination, -1, status.st_gid)
        os.chown(destination, status.st_uid, -1)
