"""The host's processors that this process may use. In a container that is not all of them."""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tsllm.errors import SettingsError, shown
from tsllm.platform.system_files import ROOT, cgroup_folders, read_value


class Processor(NamedTuple):
    core: int  # the number of its first hardware thread
    node: int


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
    return {node: usable for node, cpus in _all_nodes(root).items() if (usable := cpus & os.sched_getaffinity(0))}


def processors(root: Path = ROOT) -> list[Processor]:
    """The host's processors by their numbers, also those outside the affinity mask, which may change.

    Empty where the system does not say which of them share a core.
    """
    siblings = {
        int(path.parts[-3].removeprefix("cpu")): _read_cpus(path)
        for path in (root / "sys/devices/system/cpu").glob("cpu[0-9]*/topology/thread_siblings_list")
    }
    nodes = {cpu: node for node, cpus in _all_nodes(root).items() for cpu in cpus}
    numbers = range(max(siblings, default=-1) + 1)
    return [Processor(min(siblings.get(cpu) or {cpu}), nodes.get(cpu, 0)) for cpu in numbers]


def pins_threads() -> bool:
    """Whether threads may be pinned to cores, which TSLLM_PIN_THREADS can forbid."""
    value = os.environ.get("TSLLM_PIN_THREADS", "").strip().lower() or "true"
    if value not in ("true", "1", "false", "0"):
        raise SettingsError(f"TSLLM_PIN_THREADS must be true or false, not {shown(value)}.")
    return value in ("true", "1")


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


def _all_nodes(root: Path) -> dict[int, set[int]]:
    folders = (root / "sys/devices/system/node").glob("node[0-9]*")
    return dict(sorted((int(each.name.removeprefix("node")), _read_cpus(each / "cpulist")) for each in folders))


def _read_cpus(path: Path) -> set[int]:
    """A list such as 0-3,8."""
    ranges = (part.partition("-") for part in read_value(path).split(",") if part)
    return {cpu for first, _, last in ranges for cpu in range(int(first), int(last or first) + 1)}


def _cpu_quota(folder: Path) -> float:
    words = read_value(folder / "cpu.max").split() or [
        read_value(folder / f"cpu.cfs_{n}_us") for n in ("quota", "period")
    ]
    return int(words[0]) / int(words[1]) if len(words) == 2 and all(map(str.isdecimal, words)) else math.inf
