"""Real threads and weights on a host whose NUMA nodes are made up. check_placement.h tests the rules."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.families import save_family
from support.models import random_ids
from tsllm import LLM
from tsllm.bench.quality import all_logits
from tsllm.native import runtime
from tsllm.platform.host import Processor

TASKS = Path("/proc/self/task")
CPUS = sorted(os.sched_getaffinity(0))[:2]

pytestmark = pytest.mark.skipif(len(CPUS) < 2, reason="needs two processors")


@pytest.fixture
def on_two_nodes(monkeypatch):
    """Calls a function in a thread that may use two processors, each of which is a node."""
    monkeypatch.setattr(runtime, "processors", lambda: [Processor(cpu, cpu) for cpu in range(CPUS[1] + 1)])
    with ThreadPoolExecutor(1, initializer=os.sched_setaffinity, initargs=(0, CPUS)) as caller:
        yield lambda function: caller.submit(function).result()


def threads(name, before):
    return [int(task.name) for task in set(TASKS.iterdir()) - before if (task / "comm").read_text().strip() == name]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text"])
def test_no_bit_depends_on_the_nodes(family, on_two_nodes, tmp_path):
    save_family(tmp_path, family)
    expected = all_logits(LLM(tmp_path, quantization="int8", num_threads=1), random_ids(70))

    def check():
        with LLM(tmp_path, quantization="int8", num_threads=5, enable_prefix_caching=False) as llm:
            assert llm.model.engine.runner.runtime.numa_nodes == 2
            for count in (5, 2, 1):
                llm.model.set_threads(count)
                assert (all_logits(llm, random_ids(70)) == expected).all()

    on_two_nodes(check)


def test_a_helper_is_bound_and_follows_the_mask_and_the_caller_is_left_alone(on_two_nodes):
    def check():
        before, pool = set(TASKS.iterdir()), runtime.Runtime(threads=2)
        (helper,), (witness,) = threads("tsllm-pool", before), threads("tsllm-mask", before)
        pool.read_bandwidth(2 << 20)  # too few jobs for a review, which would free the helper on a busy host
        assert len(os.sched_getaffinity(helper)) == 1 and os.sched_getaffinity(0) == set(CPUS)

        other, deadline = set(CPUS) - os.sched_getaffinity(helper), time.monotonic() + 60
        os.sched_setaffinity(witness, other)  # as a cpuset does to every thread that was never bound
        while os.sched_getaffinity(helper) != other:
            assert time.monotonic() < deadline
            pool.read_bandwidth(2 << 20)
        assert os.sched_getaffinity(0) == set(CPUS)

    on_two_nodes(check)
