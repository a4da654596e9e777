import os

import pytest

from tsllm.errors import SettingsError
from tsllm.platform.host import bind_to_node, numa_nodes, pins_threads, processors, usable_threads
from tsllm.platform.memory import memory_by_limit

GIB = 1 << 30
V2 = {
    "proc/self/cgroup": "0::/pod/worker",
    "proc/self/mountinfo": "30 25 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw",
    "sys/fs/cgroup/pod/worker/cpu.max": "max 100000",
    "sys/fs/cgroup/pod/worker/memory.max": "max",
    "sys/fs/cgroup/pod/cpu.max": "350000 100000",
    "sys/fs/cgroup/pod/memory.max": 4 * GIB,
    "sys/fs/cgroup/pod/memory.current": 3 * GIB,
    "sys/fs/cgroup/pod/memory.stat": f"anon {GIB}\nactive_file {GIB}\ninactive_file {GIB}",
}
V1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
    "proc/self/mountinfo": "1 0 0:1 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
    "2 0 0:2 /docker/abc /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 50000,
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 2 * GIB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 2 * GIB,
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}",
}
UNLIMITED = V1 | {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": -1, "sys/fs/cgroup/memory/memory.limit_in_bytes": 2**63}
PAIRED = {f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": f"{i % 4},{i % 4 + 4}" for i in range(8)}


@pytest.mark.parametrize(("files", "threads", "gib"), [(V2, 3, 3), (V1, 1, 1), (UNLIMITED, 8, 64), (PAIRED, 4, 64)])
def test_limits(files, threads, gib, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    for name, text in (files | {"proc/meminfo": f"MemAvailable: {64 << 20} kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert (usable_threads(tmp_path), min(memory_by_limit(tmp_path).values())) == (threads, gib * GIB)


def test_omp_num_threads_wins(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "7,2")
    assert usable_threads() == 7
    monkeypatch.setenv("OMP_NUM_THREADS", "many")
    with pytest.raises(SettingsError, match="many"):
        usable_threads()


def test_a_worker_keeps_to_the_processors_of_its_node(tmp_path, monkeypatch):
    for node, cpus in enumerate(["0-1,4-5", "2-3,6,7", "8-9", ""]):  # the last has only memory
        (folder := tmp_path / f"sys/devices/system/node/node{node}").mkdir(parents=True)
        (folder / "cpulist").write_text(f"{cpus}\n")
    bound = []
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(7)))
    monkeypatch.setattr(os, "sched_setaffinity", lambda pid, cpus: bound.append(cpus))
    assert numa_nodes(tmp_path) == {0: {0, 1, 4, 5}, 1: {2, 3, 6}}
    bind_to_node(1, tmp_path)
    assert bound == [{2, 3, 6}]
    with pytest.raises(SettingsError, match=r"numa_node is 2.*only 0, 1"):
        bind_to_node(2, tmp_path)


def test_each_processors_core_and_node(tmp_path):
    assert processors(tmp_path) == []
    files = {f"cpu/cpu{cpu}/topology/thread_siblings_list": text for cpu, text in {0: "0-1", 1: "0-1", 3: "3"}.items()}
    for name, text in (files | {"node/node0/cpulist": "0-1", "node/node8/cpulist": "3"}).items():
        (path := tmp_path / "sys/devices/system" / name).parent.mkdir(parents=True)
        path.write_text(f"{text}\n")
    assert processors(tmp_path) == [(0, 0), (0, 0), (2, 0), (3, 8)]  # number 2 is offline


def test_pinning_can_be_forbidden(monkeypatch):
    for value, expected in {"": True, "1": True, "False": False, "0": False}.items():
        monkeypatch.setenv("TSLLM_PIN_THREADS", value)
        assert pins_threads() == expected
    monkeypatch.setenv("TSLLM_PIN_THREADS", "0-7")
    with pytest.raises(SettingsError, match=r"TSLLM_PIN_THREADS.*0-7"):
        pins_threads()
