"""Reads Linux's files under /proc and /sys, and finds this process's cgroups. Tests give another `root`."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

ROOT = Path("/")


def cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """Our cgroup's folder and its ancestors, in version 1 and 2: a limit on any of them binds us."""
    paths = {}  # by controller; version 2 names none
    for line in read_value(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), PurePosixPath(path)))
    for line in read_value(root / "proc/self/mountinfo").splitlines():
        words = line.split()
        kind, options = words[words.index("-") + 1], words[-1].split(",")
        key = "" if kind == "cgroup2" else controller if kind == "cgroup" and controller in options else None
        if key is None or key not in paths:
            continue
        # A container often has its own cgroup mounted as the top.
        inside = paths[key].relative_to(words[3]) if paths[key].is_relative_to(words[3]) else PurePosixPath()
        yield from (root / words[4].lstrip("/") / folder for folder in (inside, *inside.parents))


def read_value(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def read_table(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, read_value(path).splitlines()) if len(words) > 1}
