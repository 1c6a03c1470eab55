"""Every command writes to an existing output path, which keeps its permissions."""

import errno
import os
import re
import shutil
import stat
import struct
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from embedding_repair import RepairError, apply_patch, predict_file, repair, simulate_damage
from embedding_repair.export.destination import lock_output_path
from tests import tiny

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs POSIX ACLs")
ACCESS_ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"
# (tag, permissions, id) of the owner, user 4321, the group, the mask and all others.
ACL_ENTRIES = [(1, 7, -1), (2, 5, 4321), (4, 0, -1), (16, 5, -1), (32, 0, -1)]
ACL = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in ACL_ENTRIES)


@pytest.fixture(scope="module")
def commands(broken, intact, test_file, tmp_path_factory):
    result, directory = repair(broken, recipe="mean"), tmp_path_factory.mktemp("repaired")
    result.save(directory)
    return {
        "run": lambda out: result.save(out, overwrite=True),
        "apply": lambda out: apply_patch(broken, directory / "patch.safetensors", out),
        "damage": lambda out: simulate_damage(intact, out, overwrite=True),
        "predict": lambda out: predict_file(intact, test_file, out, overwrite=True),
    }


def create_output_path(parent, is_file):
    parent.mkdir(exist_ok=True)
    path = parent / ("out.csv" if is_file else "out")
    path.touch() if is_file else path.mkdir()
    return path


def read_output(path):
    return path.read_bytes() if path.is_file() else tiny.files_in(path)


def claim_path(path):
    return lock_output_path(path, [], lambda _: None, overwrite=True)


def write_files(directory, content):
    (directory / "model").mkdir(parents=True)
    for name in "manifest.json", "model/weights", f"{content}.txt":
        (directory / name).write_text(content)


def intercept_renames(monkeypatch, check):
    def wrap(original):
        def rename(source, destination):
            check(Path(source), Path(destination))
            original(source, destination)

        return rename

    for name in "rename", "replace":
        monkeypatch.setattr(os, name, wrap(getattr(os, name)))


def simulate_mount(monkeypatch, mount_point):
    def check(source, destination):
        if mount_point in (source, destination):
            raise OSError(errno.EBUSY, "Device or resource busy")
        if source.is_relative_to(mount_point) != destination.is_relative_to(mount_point):
            raise OSError(errno.EXDEV, "Invalid cross-device link")

    intercept_renames(monkeypatch, check)


def get_permissions(path):
    status = path.stat()
    attributes = {name: os.getxattr(path, name) for name in os.listxattr(path)}
    return stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid, attributes


def set_acl(path, name):
    try:
        os.setxattr(path, name, ACL)
    except OSError:
        pytest.skip("the file system has no ACLs")


@pytest.mark.parametrize("command", ["run", "apply", "damage", "predict"])
def test_a_mount_point_in_a_read_only_parent_is_filled(commands, command, tmp_path, monkeypatch):
    output = create_output_path(tmp_path / "parent", command == "predict")
    commands[command](expected := tmp_path / output.name)
    if output.is_dir():
        (output / "lost+found").mkdir()
    simulate_mount(monkeypatch, output)
    # root ignores a directory's mode, so its modification time shows that nothing was created.
    monkeypatch.setattr(os, "access", lambda path, _: path != output.parent)
    os.utime(output.parent, (0, 0))
    for _ in range(1 if command == "apply" else 2):
        commands[command](output)
        assert read_output(output) == read_output(expected)
    assert output.parent.stat().st_mtime == 0
    assert output.is_file() or (output / "lost+found").is_dir()
    assert not list(tmp_path.rglob(".unfinished-*"))


@pytest.mark.parametrize("has_acl", [False, True])
@pytest.mark.parametrize("command", ["run", "apply", "damage", "predict"])
def test_existing_paths_keep_their_permissions(commands, command, has_acl, tmp_path):
    output = create_output_path(tmp_path, command == "predict")
    if command != "apply":
        commands[command](output)
    paths = [output, *output.rglob("*")]
    for path in paths:
        path.chmod(0o700 if path.is_dir() else 0o640)
        with suppress(OSError):  # Only root may.
            os.chown(path, 1234, 5678)
        if has_acl:
            set_acl(path, ACCESS_ACL)
    expected = [*map(get_permissions, paths)]
    commands[command](output)
    assert read_output(output)
    assert [*map(get_permissions, paths)] == expected


def test_a_replaced_file_does_not_gain_the_default_acl(tmp_path):
    output = create_output_path(tmp_path, is_file=True)
    set_acl(tmp_path, DEFAULT_ACL)
    expected = get_permissions(output)
    with claim_path(output) as draft:
        draft.write_text("new")
    assert get_permissions(output) == expected


@pytest.mark.parametrize("is_file", [False, True])
def test_only_the_owner_can_read_a_staged_result(is_file, tmp_path):
    with claim_path(create_output_path(tmp_path, is_file)) as draft:
        assert stat.S_IMODE(draft.parent.stat().st_mode) == 0o700
        draft.touch() if is_file else draft.mkdir()


@pytest.mark.parametrize("error_type", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("failing_move", range(6))
def test_a_failed_move_restores_the_old_result(failing_move, error_type, tmp_path, monkeypatch):
    output, destinations = tmp_path / "out", []
    write_files(output, "old")
    old_files = tiny.files_in(output)

    def check(_, destination):
        destinations.append(destination)
        # Wherever a kill comes, a manifest lies only beside a complete result.
        assert not (output / "manifest.json").exists() or len(list(output.glob("[!.]*"))) == 3
        if len(destinations) == failing_move + 1:
            raise error_type("simulated")

    intercept_renames(monkeypatch, check)
    with pytest.raises((RepairError, KeyboardInterrupt)) as raised, claim_path(output) as draft:
        write_files(draft, "new")
        new_files = tiny.files_in(draft)
    if error_type is OSError:
        kept = Path(re.search(r"simulated\. The new result is in (.*)\.$", str(raised.value))[1])
        assert tiny.files_in(kept) == new_files
        shutil.rmtree(kept.parent)
    assert tiny.files_in(output) == old_files


def test_a_failed_write_to_a_mounted_file_keeps_both_versions(tmp_path, monkeypatch):
    output, copy_file = tmp_path / "out.csv", shutil.copyfile
    output.write_text("old")
    simulate_mount(monkeypatch, output)

    def copy_until_full(source, destination):
        if source.read_text() == "new":
            destination.write_text("n")
            raise OSError(errno.ENOSPC, "No space left on device")
        copy_file(source, destination)

    monkeypatch.setattr(shutil, "copyfile", copy_until_full)
    with pytest.raises(RepairError, match="The new result is in"), claim_path(output) as draft:
        draft.write_text("new")
    assert output.read_text() == "old"
    assert [path.read_text() for path in tmp_path.glob("finished-*/out.csv")] == ["new"]


def test_a_second_run_to_an_existing_directory_is_refused(tmp_path):
    with claim_path(tmp_path) as draft:
        draft.mkdir()
        with pytest.raises(RepairError, match="Another run is writing"), claim_path(tmp_path):
            pass


def test_a_special_file_is_never_replaced(tmp_path):
    os.mkfifo(path := tmp_path / "out.csv")
    with pytest.raises(RepairError, match="not a writable regular file"), claim_path(path):
        pass
