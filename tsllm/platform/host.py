"""The processors and memory that this process may use, which in a container are not the host's."""

import atexit
import gc
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from tsllm.errors import SettingsError, shown

_ROOT = Path("/")
_NO_LIMIT = 1 << 60  # version 1 of cgroups gives a number beyond this for none


def usable_threads(root: Path = _ROOT) -> int:
    """OMP_NUM_THREADS if it is set; else the usable cores."""
    if explicit := os.environ.get("OMP_NUM_THREADS", "").strip():
        outermost = explicit.split(",")[0]  # OpenMP takes one number for each level of nesting
        if not outermost.isdecimal() or int(outermost) < 1:
            raise SettingsError(f"OMP_NUM_THREADS must be a positive whole number, not {shown(explicit)}.")
        return int(outermost)
    return usable_cores(root)


def usable_cores(root: Path = _ROOT) -> int:
    """The cores in the affinity mask, capped by any CPU quota."""
    quotas = (_cpu_quota(folder) for folder in _cgroups("cpu", root))
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return max(1, math.floor(min([count_cores(cpus, root), *quotas])))


def numa_nodes(root: Path = _ROOT) -> dict[int, set[int]]:
    """The processors that this process may use, by their NUMA node. Empty where the system names no nodes."""
    nodes = {}
    for folder in (root / "sys/devices/system/node").glob("node[0-9]*"):
        ranges = (part.partition("-") for part in _read(folder / "cpulist").split(",") if part)
        cpus = {cpu for first, _, last in ranges for cpu in range(int(first), int(last or first) + 1)}
        if usable := cpus & os.sched_getaffinity(0):
            nodes[int(folder.name.removeprefix("node"))] = usable
    return dict(sorted(nodes.items()))


def bind_to_node(node: int, root: Path = _ROOT) -> None:
    """Keep this thread, and those that it starts, on one node. Linux then takes their new memory from there too."""
    if node not in (nodes := numa_nodes(root)):
        known = f"only {', '.join(map(str, nodes))}" if nodes else "none"
        raise SettingsError(f"numa_node is {node}, and of this host's nodes this process may use {known}.")
    os.sched_setaffinity(0, nodes[node])


def count_cores(cpus: Iterable[int], root: Path = _ROOT) -> int:
    """Two hardware threads of one core share its vector units, so they count once."""
    folder = root / "sys/devices/system/cpu"
    return len({_read(folder / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu) for cpu in cpus})


def memory_by_limit(root: Path = _ROOT) -> dict[str, int]:
    """The bytes left on the host, and under each cgroup's limit. Its inode names a cgroup in any container.

    Cached files count as free, since the kernel gives them up.
    """
    host = _table(root / "proc/meminfo").get("MemAvailable:")
    room = {"host": host * 1024 if host is not None else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")}
    for folder in _cgroups("memory", root):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdecimal() and int(limit) < _NO_LIMIT:
            used = int(_read(folder / "memory.current") or _read(folder / "memory.usage_in_bytes") or 0)
            stat = _table(folder / "memory.stat")
            files = sum(stat.get(f"total_{kind}", stat.get(kind, 0)) for kind in ("active_file", "inactive_file"))
            room[f"{folder.stat().st_ino % 2**32:x}"] = int(limit) - max(0, used - files)
    return room


def resident_bytes() -> int:
    """The memory that this process has touched, without the files that it maps."""
    pages = _read(Path("/proc/self/statm")).split()
    return (int(pages[1]) - int(pages[2])) * os.sysconf("SC_PAGE_SIZE") if pages else 0


def _cpu_quota(folder: Path) -> float:
    words = _read(folder / "cpu.max").split() or [_read(folder / f"cpu.cfs_{n}_us") for n in ("quota", "period")]
    return int(words[0]) / int(words[1]) if len(words) == 2 and all(map(str.isdecimal, words)) else math.inf


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """Our cgroup's folder and its ancestors, in version 1 and 2: a limit on any of them binds us."""
    paths = {}  # by controller; version 2 names none
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), PurePosixPath(path)))
    for line in _read(root / "proc/self/mountinfo").splitlines():
        words = line.split()
        kind, options = words[words.index("-") + 1], words[-1].split(",")
        key = "" if kind == "cgroup2" else controller if kind == "cgroup" and controller in options else None
        if key is None or key not in paths:
            continue
        # A container often has its own cgroup mounted as the top.
        inside = paths[key].relative_to(words[3]) if paths[key].is_relative_to(words[3]) else PurePosixPath()
        yield from (root / words[4].lstrip("/") / folder for folder in (inside, *inside.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _table(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, _read(path).splitlines()) if len(words) > 1}


def calm_the_collector() -> None:
    """For a process that serves one model for life, once that is loaded.

    Python's collector would otherwise run within every step of many streams, and now and then walk all of torch and
    transformers while they wait.
    """
    gc.collect()
    gc.freeze()
    atexit.register(gc.unfreeze)  # Triton reports what is not freed at exit
    gc.set_threshold(20_000)
