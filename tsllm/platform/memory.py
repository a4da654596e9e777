"""The memory that this process may use, which in a container is not the host's."""

import os
from pathlib import Path

from tsllm.platform.system_files import ROOT, cgroup_folders, read_table, read_value

_NO_LIMIT = 1 << 60  # version 1 of cgroups gives a larger number for "no limit"


def memory_by_limit(root: Path = ROOT) -> dict[str, int]:
    """The bytes left on the host, and under each cgroup's limit. Its inode names a cgroup in any container.

    Cached files count as free, since the kernel gives them up.
    """
    host = read_table(root / "proc/meminfo").get("MemAvailable:")
    room = {"host": host * 1024 if host is not None else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")}
    for folder in cgroup_folders("memory", root):
        limit = read_value(folder / "memory.max") or read_value(folder / "memory.limit_in_bytes")
        if limit.isdecimal() and int(limit) < _NO_LIMIT:
            used = int(read_value(folder / "memory.current") or read_value(folder / "memory.usage_in_bytes") or 0)
            stat = read_table(folder / "memory.stat")
            files = sum(stat.get(f"total_{kind}", stat.get(kind, 0)) for kind in ("active_file", "inactive_file"))
            room[f"{folder.stat().st_ino % 2**32:x}"] = int(limit) - max(0, used - files)
    return room


def resident_bytes() -> int:
    """The memory that this process has touched, without the files that it maps."""
    pages = read_value(Path("/proc/self/statm")).split()
    return (int(pages[1]) - int(pages[2])) * os.sysconf("SC_PAGE_SIZE") if pages else 0
