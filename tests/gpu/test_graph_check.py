"""The check at load catches a graph that does not repeat its launches, in any row."""

import pytest
import torch

from support.families import save_family
from support.gpus import Trace, open_gpu, weights_of
from tsllm.errors import UnsuitedError
from tsllm.runners.base import CacheSizes
from tsllm.runners.gpu.checks.graphs import GraphCheck
from tsllm.runners.gpu.inputs import Bounds, StepShape
from tsllm.runners.gpu.model import GpuModel
from tsllm.runners.gpu.parts import Parts
from tsllm.runners.gpu.runner import GpuRunner
from tsllm.scheduling.cache_specs import FULL, STATE

LENGTH = 400


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_family(folder, "lfm2", num_key_value_heads=1, num_hidden_layers=2, layer_types=["conv", "full_attention"])
    model = GpuModel(Parts(open_gpu("bfloat16"), weights_of(folder)))
    runner = GpuRunner(model, Bounds(16, 5, 16, LENGTH), CacheSizes())
    runner.shapes = [StepShape(16, True), StepShape(5, False), StepShape(1, False)]
    check = GraphCheck(runner, LENGTH)
    runner.resize_caches(check.sizes + CacheSizes({FULL: 4}))
    check.run_plainly()
    assert check.is_finite
    runner.record_graphs()
    return runner, check


def without(name):
    def graph(runner, shape):
        with Trace(runs_kernels=False) as trace:
            runner.launch(shape)
        assert name in trace.names
        trace.calls = [call for call in trace.calls if call[0] != name]
        return trace.replay

    return graph


def then(change):
    def graph(runner, shape):
        right = runner.graphs[shape]
        return lambda: (right(), change(runner))

    return graph


def with_stale(name):
    """It reads a copy of an input from when it was recorded."""

    def graph(runner, shape):
        right = runner.graphs[shape]
        given = runner.buffers.sampled if name == "sampled" else runner.buffers.section(shape, name)
        return lambda: (given.zero_(), right())

    return graph


def forgetting(group):
    """Its own result is right, and what it wrote to a cache is lost."""

    def forget(runner):
        for key, memory in runner.memories.items():
            if memory.group == group:
                runner.caches[key].zero_()

    return then(forget)


FAULTS = {
    "it does nothing": (StepShape(1, False), lambda *_: lambda: None),
    "a row is 3% off": (StepShape(5, False), then(lambda runner: runner.output[1].mul_(1.03))),
    "the last single row is zero": (StepShape(5, False), then(lambda runner: runner.output[4].zero_())),
    "a row is NaN": (StepShape(16, True), then(lambda runner: runner.output[2, :1].fill_(torch.nan))),
    "splits are not merged": (StepShape(1, False), without("merge_kernel")),
    "positions are stale": (StepShape(5, False), with_stale("positions")),
    "sampled tokens are stale": (StepShape(1, False), with_stale("sampled")),
    "keys are lost": (StepShape(16, True), forgetting(FULL)),
    "states are lost": (StepShape(16, True), forgetting(STATE)),
}


def test_right_graphs_pass(recorded):
    recorded[1].confirm()


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, recorded, monkeypatch):
    (runner, check), (shape, graph) = recorded, FAULTS[fault]
    monkeypatch.setitem(runner.graphs, shape, graph(runner, shape))
    with pytest.raises(UnsuitedError, match="differs from its own kernels"):
        check.confirm()
