"""What a step asks of a GPU: how many launches, nothing to read back, and the same for any step of a shape."""

import random

import numpy as np
import pytest
import torch
from random_model import random_checkpoint

from support.families import BASE, NATIVE, save_family
from support.gpus import Trace, runner_for, weights_of
from tsllm.checkpoints.formats.safetensors import tensor_of
from tsllm.checkpoints.lora import LowRank
from tsllm.models.weights import DescribedWeights
from tsllm.runners.gpu.dummy_batches import DummyBatch
from tsllm.runners.gpu.inputs import Bounds, Needs, Packer, StepShape
from tsllm.scheduling.cache_specs import FULL, WINDOW


def traced(runner, spans):
    """Trace itself refuses whatever would read the GPU."""
    with Trace(runs_kernels=False) as trace:
        runner.run(spans)
    return trace


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_the_launches_of_a_llama_layer(quantization, gpu, tmp_path):
    counts = []
    for layers in (1, 3):
        config = BASE | {"model_type": "llama", "num_hidden_layers": layers}
        batch = DummyBatch([9, 9], 200)
        runner = runner_for(gpu, DescribedWeights(random_checkpoint(tmp_path, config, quantization), None), batch)
        counts.append([len(traced(runner, spans).calls) for spans in batch.steps([(7, 1), (1, 1)])])
    assert [(more - fewer) / 2 for fewer, more in zip(*counts, strict=True)] == [11, 10]


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "glm4_moe", "qwen3_5_moe_text", "lfm2", "ministral3"])
def test_steps_of_one_shape_launch_the_same_and_read_nothing(family, gpu, tmp_path):
    assert family in NATIVE
    save_family(tmp_path, family)
    batch = DummyBatch([200] * 4, 200, has_states=True)
    runner, outlines = runner_for(gpu, weights_of(tmp_path), batch), {}
    for spans in batch.steps([(17, 0, 0, 0), (9, 1, 1, 21), (1, 1, 1, 0), (150, 3, 1, 1), (1, 1, 1, 1), (2, 2, 2, 20)]):
        assert "copy_" in traced(runner, spans).names
        shape = runner.packer.pack(spans)[0]
        with Trace(runs_kernels=False) as trace:
            runner.compute(shape)
        assert outlines.setdefault(shape, trace.outline) == trace.outline
    assert len(outlines) == 3
    runner.shapes = [StepShape(16, True), StepShape(1, False)]
    runner.record_graphs()  # which first runs steps whose numbers are all zero


def test_steps_without_adapters_keep_their_graphs_and_others_get_theirs_when_needed(gpu, tmp_path):
    save_family(tmp_path, "llama", num_hidden_layers=1)
    weights, batch = weights_of(tmp_path), DummyBatch([4], 200)
    factors = (tensor_of(np.random.default_rng(0).normal(0, 0.1, size)) for size in ((2, 96), (64, 2)))
    runner = runner_for(gpu, weights, batch, [{"model.layers.0.mlp.down_proj.weight": LowRank(*factors, 1.0)}])
    (spans,), plain, adapted = batch.steps([(1,)]), StepShape(1, False), StepShape(1, False, 1)
    assert {plain, adapted} < set(runner.shapes)

    def logits(adapter):
        batch.sequences[0].adapter = adapter
        return runner.run(spans).logits

    expected = logits(0), logits(1)
    assert not torch.allclose(*expected)
    runner.shapes = [adapted, plain]
    runner.record_graphs()
    runner.forget_adapter_graphs()
    torch.testing.assert_close(logits(0), expected[0])
    assert list(runner.graphs) == [plain]
    torch.testing.assert_close(logits(1), expected[1])
    assert list(runner.graphs) == [plain, adapted]


def test_the_trace_does_see_a_read(gpu):
    with pytest.raises(AssertionError, match="reads the GPU"), Trace():
        gpu.zeros(1).item()


def test_every_step_within_the_bounds_fits_a_shape_with_little_padding():
    chance, bounds = random.Random(0), Bounds(tokens=2100, sequences=300, logits=300, length=4000)
    packer = Packer(Needs(32, 66, paged_groups=[FULL, WINDOW], has_states=True, has_details=True, adapters=40), bounds)
    batch = DummyBatch([chance.choice([5, 300, 4000]) for _ in range(300)], 200, adapters=40, has_states=True)
    counts = [
        [chance.choice(sizes) for _ in range(chance.randint(1, 300))]
        for sizes in [[1], [1, 2], [7], [1] * 40 + [150]] * 20
    ]
    for spans in batch.steps(own for own in counts if sum(own) <= bounds.tokens):
        spans = [
            span._replace(position=chance.randint(0, len(span.sequence.tokens) - len(span.tokens))) for span in spans
        ]
        (shape, numbers), total = packer.pack(spans), sum(len(span.tokens) for span in spans)
        assert len(numbers) <= packer.capacity
        assert total <= shape.tokens <= total + max(32, min(64, total // 2), total // 8)
        places = packer.layout(shape)[0]
        merges = numbers[slice(*places["merges"][:2])].reshape(-1, 4)[1:]
        assert (merges[:, 1] + merges[:, 2]).max() <= packer.split_tiles(shape)
