"""Who can reach the folder, what else it may hold, and its size."""

import errno
import hashlib
import os
import shutil
import stat
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from tsllm.disk_cache import quota
from tsllm.disk_cache.folder import SUBFOLDER, Folder
from tsllm.disk_cache.quota import Quota
from tsllm.errors import SettingsError

SIZE, LIMIT = 10 * 4096, 110 * 4096  # ten files fit
WRITER = f"""
import os, sys, time
from tsllm.disk_cache.folder import Folder
from tsllm.disk_cache.quota import Quota

folder, quota = Folder(sys.argv[1]), Quota({LIMIT})
for number in range(10**9):
    with folder.opened() as opened:
        quota.add(opened, os.urandom(32).hex(), memoryview(bytes({SIZE})), time.time_ns())
    if number == 30:
        print("full", flush=True)
    time.sleep(0.002)
"""


def name_of(number):
    return hashlib.sha256(str(number).encode()).hexdigest()


def add(path, numbers, room=None):
    room = room or Quota(LIMIT)
    with Folder(path).opened() as folder:
        return all(room.add(folder, name_of(number), memoryview(bytes(SIZE)), time.time_ns()) for number in numbers)


def kept(path, numbers=range(100)):
    return [number for number in numbers if (path / SUBFOLDER / name_of(number)).exists()]


def disk_bytes(path):
    return sum(each.lstat().st_blocks * 512 for each in path.rglob("*"))


def test_all_that_it_makes_is_private_under_any_umask(tmp_path):
    before = os.umask(0)
    try:
        add(tmp_path / "a" / "b", range(2))
    finally:
        os.umask(before)
    modes = {(each.is_dir(), stat.S_IMODE(each.stat().st_mode)) for each in tmp_path.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_a_folder_that_is_not_private_is_refused_and_left_as_it_is(tmp_path, monkeypatch):
    def refusal(path):
        with pytest.raises(SettingsError, match="prefix_cache_dir") as caught:
            Folder(path)
        return str(caught.value)

    (outer := tmp_path / "outer").mkdir()
    for mode in (0o777, 0o1777, 0o770):
        outer.chmod(mode)
        assert "other users can write to it" in refusal(outer)
    outer.chmod(0o755)
    (outer / SUBFOLDER).symlink_to(tmp_path)
    assert "symbolic link" in refusal(outer)
    (outer / SUBFOLDER).unlink()
    (outer / SUBFOLDER).mkdir()
    (outer / SUBFOLDER).chmod(0o750)
    assert "other users can use" in refusal(outer)
    (tmp_path / "file").touch()
    assert "Not a directory" in refusal(tmp_path / "file") and "path" in refusal("~nobody-has-this-name/x")
    someone_else = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: someone_else)
    assert "belongs to another user" in refusal(outer)
    assert sorted(each.name for each in tmp_path.rglob("*")) == ["file", "outer", SUBFOLDER]


def test_the_users_own_link_to_a_folder_is_followed(tmp_path):
    (tmp_path / "disk").mkdir(0o755)
    (tmp_path / "link").symlink_to("disk")
    assert add(tmp_path / "link", [1]) and kept(tmp_path / "disk") == [1]


def test_no_other_file_is_deleted_or_written_through_a_link(tmp_path):
    inner = Folder(tmp_path).path / SUBFOLDER
    others = [tmp_path / "thesis", tmp_path / name_of(0), inner / "notes"]
    for path in others:
        path.write_text("sixteen letters.")
        os.utime(path, (0, 0))
    for name in ("partial", name_of(1), name_of(200)):
        (inner / name).symlink_to(others[0])
    (inner / "total").hardlink_to(others[0])
    assert add(tmp_path, range(30))
    assert [path.read_text() for path in others] == ["sixteen letters."] * 3 and kept(tmp_path) == [*range(20, 30)]


@pytest.mark.parametrize("total", [b"", bytes(16), b"\xff" * 16, None])
def test_the_limit_holds_whatever_becomes_of_the_total(total, tmp_path):
    add(tmp_path, range(10), room := Quota(LIMIT))
    path = tmp_path / SUBFOLDER / "total"
    path.unlink() if total is None else path.write_bytes(total)
    assert add(tmp_path, range(10, 13), room) and kept(tmp_path) == [*range(3, 13)]


def test_a_user_may_delete_the_folder_at_any_time(tmp_path):
    add(tmp_path / "cache", range(15), room := Quota(LIMIT))
    shutil.rmtree(tmp_path / "cache")
    assert add(tmp_path / "cache", range(15, 25), room) and kept(tmp_path / "cache") == [*range(15, 25)]


def test_a_lower_limit_takes_effect_at_the_first_write(tmp_path):
    add(tmp_path, range(10))
    assert add(tmp_path, [10], Quota(5 * SIZE)) and kept(tmp_path) == [7, 8, 9, 10]
    assert not add(tmp_path, [11], Quota(1)) and kept(tmp_path) == []


def test_files_from_the_future_do_not_stay_for_ever(tmp_path):
    add(tmp_path, range(10))
    for number in range(10):
        os.utime(tmp_path / SUBFOLDER / name_of(number), (time.time() + 1e6,) * 2)
    assert add(tmp_path, range(10, 20)) and kept(tmp_path) == [*range(10, 20)]


def test_it_leaves_room_on_the_disk(tmp_path, monkeypatch):
    def statvfs(folder):
        return SimpleNamespace(f_frsize=SIZE, f_blocks=100, f_bavail=free - len(kept(tmp_path)))

    monkeypatch.setattr(os, "fstatvfs", statvfs)
    free = 8
    assert add(tmp_path, range(6)) and kept(tmp_path) == [3, 4, 5]
    free = 5
    with pytest.raises(OSError, match="nearly full") as caught:
        add(tmp_path, [6])
    assert caught.value.errno == errno.ENOSPC


def test_a_writer_gives_up_on_a_lock_that_is_never_freed(tmp_path, monkeypatch):
    monkeypatch.setattr(quota, "_LOCK_SECONDS", 0.01)
    with Folder(tmp_path).opened() as folder, quota._locked(folder), pytest.raises(TimeoutError):
        add(tmp_path, [0])


def test_processes_share_the_limit_and_may_be_killed(tmp_path):
    command = [sys.executable, "-c", WRITER, tmp_path]
    writers = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    try:
        for writer in writers:
            assert writer.stdout.readline()
        for _ in range(20):
            with Folder(tmp_path).opened() as folder, quota._locked(folder):
                assert LIMIT / 2 < disk_bytes(tmp_path) <= LIMIT
            time.sleep(0.003)
    finally:
        for writer in writers:
            writer.kill()
            writer.communicate()
    (tmp_path / SUBFOLDER / "partial").write_bytes(bytes(SIZE // 2))
    assert add(tmp_path, range(10)) and kept(tmp_path) == [*range(10)] and disk_bytes(tmp_path) <= LIMIT
