"""A real Ray cluster on loopback, for the benchmark and the tests. It reports to nobody.

Its nodes come from ray.cluster_utils, which is Ray's own way to have several on one host. That runs in a process of
its own, this file as a script, because Ray reads its environment when it is imported.
"""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil


class Cluster:
    """Commands that join it need `environment`."""

    def __init__(self, home: Path) -> None:
        # Even with usage statistics off, a head asks the clouds' metadata services where it runs, unless this file
        # exists; and it reports that they are off, unless it has no URL for that.
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
            "HOME": str(home),
            "RAY_TMPDIR": str(home),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, it keeps Ray's addresses on loopback
            "RAY_memory_monitor_refresh_ms": "0",  # the host's other programs are not its concern
            "RAY_health_check_initial_delay_ms": "0",
            "RAY_health_check_period_ms": "500",  # a killed node refuses at once, and a slow one still has its timeout
            "RAY_raylet_start_wait_time_s": "600",
            "RAY_agent_register_timeout_ms": "600000",
            "RAY_worker_register_timeout_seconds": "600",
            "HF_HUB_OFFLINE": "1",
        }
        self.environment.pop("OMP_NUM_THREADS", None)  # Ray sets it to each actor's CPUs
        self.address = ""
        self._nodes: list[list[psutil.Process]] = []
        pipe = subprocess.PIPE
        self._keeper = subprocess.Popen(
            [sys.executable, __file__], env=self.environment, cwd=home, stdin=pipe, stdout=pipe, text=True
        )

    def add_node(self, core: int | None = None) -> int:
        """With one CPU. The first is the head. With `core`, all its processes stay on that one. Returns its number."""
        assert self._keeper.stdin and self._keeper.stdout
        keeper = psutil.Process(self._keeper.pid)
        before = keeper.children()
        print(json.dumps(core), file=self._keeper.stdin, flush=True)
        self.address = self.environment["RAY_ADDRESS"] = self._keeper.stdout.readline().strip()
        if not self.address:
            raise RuntimeError("A Ray node did not start.")
        self._nodes.append([child for child in keeper.children() if child not in before])
        return len(self._nodes) - 1

    def processes(self, node: int) -> list[psutil.Process]:
        found = []
        for process in self._nodes[node]:
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [process, *process.children(recursive=True)]
        return found

    def kill(self, node: int) -> None:
        _kill(self.processes(node))

    def close(self) -> None:
        with self._keeper:
            keeper = psutil.Process(self._keeper.pid)
            _kill([keeper, *keeper.children(recursive=True)])


def _kill(processes: list[psutil.Process]) -> None:
    """As a power cut would: none of them gets to say anything."""
    for act in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                act(process)


@contextlib.contextmanager
def ray_cluster() -> Iterator[Cluster]:
    """With no node yet. Its folder has a short path, since Ray's sockets lie deep inside it."""
    with (
        tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home,
        contextlib.closing(Cluster(Path(home))) as cluster,
    ):
        yield cluster


def _keep_nodes() -> None:
    """Start a node for each line of standard input, and answer with the cluster's address."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import ray.cluster_utils

    cluster, cores = ray.cluster_utils.Cluster(), os.sched_getaffinity(0)
    for line in sys.stdin:
        os.sched_setaffinity(0, cores if (core := json.loads(line)) is None else {core})
        options = {"include_dashboard": False, "no_monitor": True, "dashboard_agent_listen_port": 0}
        cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1", **options)
        print(cluster.address, file=answers, flush=True)


if __name__ == "__main__":
    _keep_nodes()
