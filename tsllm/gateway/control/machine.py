"""The cores, memory and GPUs that the registry has to give out. Tests replace this class."""

import functools
from concurrent.futures import ThreadPoolExecutor

from tsllm.loading.ledger import reserved_memory, unreserved_memory
from tsllm.platform import devices, host


class Machine:
    def threads(self) -> int:
        return host.usable_threads()

    def cores(self) -> int:
        return host.usable_cores()

    def numa_nodes(self) -> dict[int, int]:
        """The number of cores in each."""
        return {node: host.count_cores(cpus) for node, cpus in host.numa_nodes().items()}

    def free_memory(self) -> int:
        """What is neither in use nor reserved by a worker, on the host and in our cgroup."""
        return unreserved_memory()

    def reserved_memory(self) -> int:
        return reserved_memory()

    def has_gpu_driver(self) -> bool:
        return devices.has_driver()

    def gpus(self, device: str) -> tuple[devices.Gpu, ...]:
        """Those that a worker with this `device` setting may use. The first call takes seconds."""
        return _gpus(device)


@functools.cache
def _gpus(device: str) -> tuple[devices.Gpu, ...]:
    if not (first := devices.find_gpu(device)):
        return ()
    others = [] if ":" in device else [f"cuda:{index}" for index in range(1, first.count)]
    with ThreadPoolExecutor() as pool:
        return (first, *filter(None, pool.map(devices.find_gpu, others)))
