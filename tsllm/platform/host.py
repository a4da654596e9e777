"""The host's processors that this process may use. In a container that is not all of them."""

import math
import os
from collections.abc import Iterable
from pathlib import Path

from tsllm.errors import SettingsError, shown
from tsllm.platform.system_files import ROOT, cgroup_folders, read_value


def usable_threads(root: Path = ROOT) -> int:
    """OMP_NUM_THREADS if it is set; else the usable cores."""
    if explicit := os.environ.get("OMP_NUM_THREADS", "").strip():
        outermost = explicit.split(",")[0]  # OpenMP takes one number for each level of nesting
        if not outermost.isdecimal() or int(outermost) < 1:
            raise SettingsError(f"OMP_NUM_THREADS must be a positive whole number, not {shown(explicit)}.")
        return int(outermost)
    return usable_cores(root)


def usable_cores(root: Path = ROOT) -> int:
    """The cores in the affinity mask, capped by any CPU quota."""
    quotas = (_cpu_quota(folder) for folder in cgroup_folders("cpu", root))
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return max(1, math.floor(min([count_cores(cpus, root), *quotas])))


def numa_nodes(root: Path = ROOT) -> dict[int, set[int]]:
    """The processors that this process may use, by their NUMA node. Empty where the system names no nodes."""
    nodes = {}
    for folder in (root / "sys/devices/system/node").glob("node[0-9]*"):
        ranges = (part.partition("-") for part in read_value(folder / "cpulist").split(",") if part)
        cpus = {cpu for first, _, last in ranges for cpu in range(int(first), int(last or first) + 1)}
        if usable := cpus & os.sched_getaffinity(0):
            nodes[int(folder.name.removeprefix("node"))] = usable
    return dict(sorted(nodes.items()))


def bind_to_node(node: int, root: Path = ROOT) -> None:
    """Keep this thread, and those that it starts, on one node. Linux then takes their new memory from there too."""
    if node not in (nodes := numa_nodes(root)):
        known = f"only {', '.join(map(str, nodes))}" if nodes else "none"
        raise SettingsError(f"numa_node is {node}, and of this host's nodes this process may use {known}.")
    os.sched_setaffinity(0, nodes[node])


def count_cores(cpus: Iterable[int], root: Path = ROOT) -> int:
    """Two hardware threads of one core share its vector units, so they count once."""
    folder = root / "sys/devices/system/cpu"
    return len({read_value(folder / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu) for cpu in cpus})


def _cpu_quota(folder: Path) -> float:
    words = read_value(folder / "cpu.max").split() or [
        read_value(folder / f"cpu.cfs_{n}_us") for n in ("quota", "period")
    ]
    return int(words[0]) / int(words[1]) if len(words) == 2 and all(map(str.isdecimal, words)) else math.inf
