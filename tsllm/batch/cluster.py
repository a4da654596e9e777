"""Runs a job on Ray Data. The driver alone reads the input and writes the output, so no disk has to be shared.

Ray would keep the tasks of a lost actor until that actor is back, which is for ever if its node is not. So no actor is
restarted and a failed task is passed over. The job goes in rounds instead, each with the lines that are still left and
the nodes that are still there.
"""

import contextlib
import itertools
import logging
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tsllm.batch.actor import SharedRunner
from tsllm.batch.job import Job
from tsllm.batch.lines import Line, Result
from tsllm.batch.model_source import ModelSource
from tsllm.batch.runner import BatchRunner
from tsllm.errors import ModelError, SettingsError, TsllmError, shown
from tsllm.platform.collector import calm_the_collector

_CALLS_PER_ACTOR = 4  # at once, of half a batch each, so that a call's last lines never run alone
_MAX_BLOCK_BYTES = 8 << 20
_BLOCKS_PER_ROUND = 1 << 15  # which bounds what Ray's object store holds
_FRUITLESS_ROUNDS = 3  # in a row, after which the job stops


class Pool(NamedTuple):
    actors: int
    cpus: int  # of each
    gpus: int


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    """Never starts a cluster: a new head node would ask the clouds' metadata services where it is."""
    if address in ("", "local") or "://" in address:
        raise SettingsError(
            f"--ray-address takes the HOST:PORT of a running cluster's head, or auto, not {shown(address)}. "
            "Run the command on one of the cluster's nodes."
        )
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        import pyarrow  # noqa: F401 - which plain ray lacks
        import ray.data
    except ImportError:
        raise TsllmError("--ray-address needs Ray Data. Install it with: pip install 'tsllm[ray]'") from None
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise TsllmError(f"Cannot join a Ray cluster at {shown(address)}: {error}") from None
    try:
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        context.max_errored_blocks = -1
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # max_restarts has no named parameter
        for handler in logging.getLogger("ray.data").handlers:
            if handler.name == "console":  # Ray's own log files keep all of it
                handler.setLevel(logging.CRITICAL)
        yield
    finally:
        ray.shutdown()


def plan_pool(nodes: Sequence[Mapping[str, float]], device: str, actors: int | None, cpus: int | None) -> Pool:
    """An engine for each GPU, or else for each node. `nodes` are their resources, as Ray names them."""
    gpus = int(device != "cpu" and any(node.get("GPU", 0) >= 1 for node in nodes))
    if device.startswith("cuda") and not gpus:
        raise SettingsError(f"device is {device}, and the Ray cluster has no GPU.")
    sizes = [(int(node.get("CPU", 0)), int(node.get("GPU", 0)) if gpus else 1) for node in nodes]
    sizes = [(cores, engines) for cores, engines in sizes if cores and engines]
    cpus = cpus or min((max(1, cores // engines) for cores, engines in sizes), default=1)
    room = sum(min(cores // cpus, engines) if gpus else cores // cpus for cores, engines in sizes)
    if not room:
        raise TsllmError(f"No living node of the Ray cluster has {cpus} CPU{'s' * (cpus > 1)}{' and a GPU' * gpus}.")
    return Pool(actors or room, cpus, gpus)


def run_on_ray(job: Job, actors: int | None, cpus: int | None, say: Callable[[str], None]) -> Iterator[Result]:
    """The caller records each result in the job before it asks for the next."""
    import ray

    settings, fruitless = job.source.merged_settings(), 0
    while left := job.num_left:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        pool = plan_pool(nodes, settings.wanted_device, actors, cpus)
        say(f"Running {left:,} lines on Ray. Engines: {pool.actors}. CPUs for each: {pool.cpus}.")
        size = min(math.ceil(settings.max_num_seqs / 2), math.ceil(left / (pool.actors * _CALLS_PER_ACTOR)))
        reason = "its actors died, perhaps for lack of memory"
        try:
            yield from _run_round(job, pool, size)
        except ray.exceptions.RayError as error:
            reason = str(error).strip()
        fruitless = fruitless + 1 if job.num_left == left else 0
        if fruitless == _FRUITLESS_ROUNDS:
            raise TsllmError(f"Ray answered no line in {fruitless} tries, and {left:,} are left: {reason}")


def _run_round(job: Job, pool: Pool, block_size: int) -> Iterator[Result]:
    import pyarrow
    import ray.data

    blocks = itertools.islice(_blocks(job.lines_left(), block_size), _BLOCKS_PER_ROUND)
    tables = (pyarrow.Table.from_pylist([line._asdict() for line in block]) for block in blocks)
    calls = _CALLS_PER_ACTOR
    answered = ray.data.from_arrow_refs([ray.put(table) for table in tables]).map_batches(
        JobActor,
        fn_constructor_args=(job.source.absolute(), job.model_fingerprint),
        batch_size=None,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(
            size=pool.actors,
            max_tasks_in_flight_per_actor=calls,
            max_concurrent_calls_per_actor=calls,
            enable_true_multi_threading=True,
        ),
        num_cpus=pool.cpus,
        num_gpus=pool.gpus,
        max_restarts=0,
    )
    for table in answered.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for row in table.to_pylist():
            if failure := row.pop("failure"):
                raise TsllmError(failure)
            yield Result(**row)


def _blocks(lines: Iterable[Line], size: int) -> Iterator[list[Line]]:
    """Neighbours stay together, and with them their shared prefix."""
    block: list[Line] = []
    num_bytes = 0
    for line in lines:
        block.append(line)
        num_bytes += len(line.data)
        if len(block) == size or num_bytes >= _MAX_BLOCK_BYTES:
            yield block
            block, num_bytes = [], 0
    if block:
        yield block


class JobActor:
    """Gives its own failure as a row, which stops the job. A task that raises is taken for a lost node's."""

    def __init__(self, source: ModelSource, fingerprint: str) -> None:
        self._failure = ""
        try:
            if source.fingerprint() != fingerprint:
                raise ModelError(f"{source.model} differs from the model where the job was started. Copy it again.")
            self._runner = SharedRunner(BatchRunner(source))
            calm_the_collector()
        except Exception as error:
            self._fail(error)

    def __call__(self, table: Any) -> Any:
        import pyarrow

        results = [Result("", b"", True)]
        if not self._failure:
            try:
                results = self._runner.answer([Line(**row) for row in table.to_pylist()])
            except Exception as error:
                self._fail(error)
        return pyarrow.Table.from_pylist([result._asdict() | {"failure": self._failure} for result in results])

    def _fail(self, error: Exception) -> None:
        import ray

        message = str(error) if isinstance(error, TsllmError) else repr(error)
        self._failure = f"On the Ray node {ray.util.get_node_ip_address()}: {message}"
