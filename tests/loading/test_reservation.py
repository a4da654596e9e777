"""Workers in one cgroup, of which the kernel's files are modelled. The ledger is the real one."""

import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from support.models import random_ids
from support.torchserve import wait_for
from tsllm import LLM, SamplingParams
from tsllm.errors import RequestError, SettingsError
from tsllm.loading.ledger import unreserved_memory
from tsllm.loading.memory import fixed_bytes, plan_memory
from tsllm.loading.reservation import Reservation
from tsllm.platform import memory
from tsllm.runners.base import Footprint
from tsllm.scheduling.block_manager import BlockManager
from tsllm.scheduling.cache_specs import FULL, STATE, WINDOW, CacheSpec, RecurrentSpec, SlidingWindowSpec
from tsllm.settings import Settings
from tsllm.utils.sizes import MIB

SIZE = Footprint(
    weight_bytes=30 * MIB, working_bytes=6 * MIB, groups=(CacheSpec(FULL, MIB),), block_size=16, max_positions=1 << 20
)
FIXED = fixed_bytes(SIZE) // MIB
READ_LIMITS = memory.memory_by_limit
OTHER_WORKER = """
import sys
from tsllm.platform import memory
from tsllm.loading.ledger import Claim
memory.memory_by_limit = lambda: {sys.argv[1]: 1000 << 20}
claim = Claim()
print(claim.add(600 << 20), flush=True)
sys.stdin.read()
"""


class Cgroups:
    """A pod of 1000 MiB, in which we are the container `a`."""

    def __init__(self, root):
        self.root = root
        self.write("proc/meminfo", f"MemAvailable: {1 << 40} kB")
        self.write("proc/self/mountinfo", "30 25 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw")
        self.enter("pod/a")
        self.set("pod", "max", 1000)

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / f"{name}.new").write_text(text)
        (self.root / f"{name}.new").rename(self.root / name)

    def enter(self, group):
        self.write("proc/self/cgroup", f"0::/{group}")

    def set(self, group, key, mib):
        self.write(f"sys/fs/cgroup/{group}/memory.{key}", str(mib * MIB))


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def own_limits():
        """Without the host's, so that these claims take nothing from other tests."""
        return {limit: room for limit, room in READ_LIMITS(tmp_path).items() if limit != "host"}

    monkeypatch.setattr(memory, "memory_by_limit", own_limits)
    monkeypatch.setattr(memory, "resident_bytes", lambda: 0)
    return Cgroups(tmp_path)


def load(size=SIZE, **settings):
    reservation, settings = Reservation(size), Settings(**settings)
    return reservation.cover(plan_memory(size, settings, reservation.available_bytes), settings)


def test_caches_that_are_planned_leave_room_for_later_models_and_never_grow_into_each_other(cgroups):
    further = SlidingWindowSpec(WINDOW, MIB, 32, 4), RecurrentSpec(STATE, 2 * MIB)
    hybrid = replace(SIZE, groups=(*SIZE.groups, *further), max_positions=2048)
    plans, groups = [load(size) for size in (SIZE, hybrid, SIZE, SIZE)], []
    assert sum(plan.footprint.bytes_of(plan.caches) for plan in plans) > 1000 * MIB
    for plan in plans:
        size, caches = plan.footprint, plan.caches
        pool = BlockManager(size.groups, caches, 16)
        plan.reservation.govern(pool)
        groups += [(group, group.block_bytes // MIB) for group in pool.groups.values()]
        assert pool.groups[FULL].can_take(plan.reserved_cache_bytes // size.block_bytes // 2)
    cgroups.set("pod", "current", 4 * 30)  # the weights
    for group, _ in groups:
        while group.can_take(1):
            group.take()
    assert 900 < 4 * FIXED + sum(group.num_touched * mib for group, mib in groups) <= 1000


def test_a_context_that_was_asked_for_is_reserved_whole(cgroups):
    first = load(max_model_len=600 * 16)
    assert (first.reserved_cache_bytes, unreserved_memory()) == (600 * MIB, (400 - FIXED) * MIB)
    with pytest.raises(SettingsError, match="Lower max_model_len"):
        load(max_model_len=600 * 16)
    gc.collect()
    with pytest.raises(SettingsError, match=r"300 MiB is available\. Models have reserved 700 MiB more"):
        load(replace(SIZE, weight_bytes=500 * MIB))


def test_of_workers_that_load_at_the_same_moment_those_that_fit_do(cgroups):
    def attempt(_):
        together.wait()
        try:
            return Reservation(replace(SIZE, weight_bytes=230 * MIB))
        except SettingsError as error:
            assert "unload another model" in str(error)
            return None

    together = threading.Barrier(5)
    with ThreadPoolExecutor(5) as pool:
        assert len(list(filter(None, pool.map(attempt, range(5))))) == 3


def test_a_claim_ends_with_its_process(cgroups):
    command = [sys.executable, "-c", OTHER_WORKER, *memory.memory_by_limit()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        assert (worker.stdout.readline(), unreserved_memory()) == (b"True\n", 400 * MIB)
        worker.kill()
    assert unreserved_memory() == 1000 * MIB


def test_a_claim_counts_only_against_the_limits_that_bind_its_worker(cgroups):
    held = Reservation(SIZE)
    cgroups.set("other", "max", 500)
    cgroups.set("pod/b", "max", 950)
    left = []
    for group in ("other", "pod/b"):
        cgroups.enter(group)
        left.append(unreserved_memory() // MIB)
    assert left == [500, 1000 - FIXED]
    del held
    wait_for(lambda: unreserved_memory() == 950 * MIB)


def test_a_model_that_was_dropped_gives_way(cgroups):
    cycle = [Reservation(replace(SIZE, weight_bytes=700 * MIB))]
    cycle.append(cycle)
    del cycle
    wait_for(lambda: unreserved_memory() == 1000 * MIB, 5)


def test_a_reservation_ends_with_its_pool_though_the_groups_remain(cgroups):
    plan = load()
    plan.reservation.govern(pool := BlockManager(SIZE.groups, plan.caches, 16))
    group, most = pool.groups[FULL], plan.num_blocks
    del plan
    assert group.can_take(most)
    del pool
    wait_for(lambda: unreserved_memory() == 1000 * MIB, 5)


def test_memory_that_has_been_touched_is_not_counted_twice(cgroups, monkeypatch):
    reservation = Reservation(SIZE)
    monkeypatch.setattr(memory, "resident_bytes", lambda: 20 * MIB)
    cgroups.set("pod", "current", 20)
    reservation.refresh()
    assert unreserved_memory() == (1000 - FIXED) * MIB


@pytest.mark.parametrize("runner", ["native", "packed"])
def test_without_memory_requests_take_turns_and_only_one_that_cannot_run_alone_fails(tiny, cgroups, runner):
    greedy, prompts = (
        SamplingParams(max_tokens=20, temperature=0, ignore_eos=True),
        [random_ids(60, n) for n in range(8)],
    )
    with LLM(tiny, runner=runner) as llm:
        expected, size = llm.generate(prompts, greedy), llm.model.plan.footprint
        assert unreserved_memory() > 1000 * MIB - size.working_bytes - 64 * MIB  # which only a server keeps
    gc.collect()
    wait_for(lambda: unreserved_memory() == 1000 * MIB)
    cgroups.write("sys/fs/cgroup/pod/memory.max", str(fixed_bytes(size) + 8 * size.cache_bytes(200)))
    with LLM(tiny, runner=runner) as llm:
        cgroups.set("pod", "current", 1000)  # another program
        assert [each.token_ids for each in llm.generate(prompts, greedy)] == [each.token_ids for each in expected]
        for prompt in (
            random_ids(500),
            random_ids(llm.model.engine.scheduler.block_manager.groups[FULL].num_reserved * 16 - 5),
        ):
            with pytest.raises(RequestError, match="no memory for the KV cache") as raised:
                llm.generate([prompt], greedy)
            assert raised.value.status == 503
        llm.model.engine.scheduler.block_manager.audit([])
        cgroups.set("pod", "max", 2000)
        llm.model.plan.reservation.refresh()
        assert len(llm.generate([random_ids(500)], greedy)[0].token_ids) == 20
