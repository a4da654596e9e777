"""The attention kernel as the packed runner calls it, against plain torch."""

from array import array

import pytest
import torch

from support.gpus import open_gpu
from tsllm.runners.base import CacheSizes
from tsllm.runners.gpu import inputs
from tsllm.runners.gpu.step import allocate
from tsllm.runners.hf.packed.attention import TorchAttention
from tsllm.runners.hf.packed.batch import Batch
from tsllm.runners.hf.packed.gpu_runner import TritonAttention
from tsllm.runners.hf.packed.layers import AttentionCall
from tsllm.scheduling.cache_specs import FULL
from tsllm.scheduling.sequence import Sequence, Span

LAYERS = {
    "grouped": AttentionCall(4, 2, 32, 32, 0.2, 0, 0.0, 0),
    "odd sizes": AttentionCall(3, 1, 24, 12, 0.2, 0, 0.0, 0),
    "wider values": AttentionCall(2, 2, 10, 40, 0.2, 0, 0.0, 0),
    "heads of 256": AttentionCall(2, 1, 256, 256, 0.06, 70, 0.0, 0),
    "heads of 512": AttentionCall(2, 1, 512, 512, 0.04, 0, 0.0, 0),
    "window and cap": AttentionCall(2, 2, 16, 16, 0.5, 21, 1.5, 0),
    "many in a group, with sinks": AttentionCall(20, 1, 16, 16, 0.2, 70, 0.0, 0),
}
STEPS = [(75, 5, 0), (1, 66, 2), (1, 1, 1)]  # prefill, a mixture, and decoding


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", LAYERS)
def test_it_agrees_with_plain_torch(name, dtype, device, monkeypatch):
    if dtype == "bfloat16" and not (device.type == "cuda" and torch.cuda.is_bf16_supported()):
        pytest.skip("needs a GPU with bfloat16")
    monkeypatch.setattr(inputs, "LEAST_SPLIT", 32)  # so that decoding splits the keys
    torch.manual_seed(0)
    gpu, layer, blocks = open_gpu(dtype), LAYERS[name], torch.randperm(15).view(3, 5).tolist()
    kernel, reference = TritonAttention(gpu, [layer]), TorchAttention([layer], 15, device, gpu.dtype)
    caches = allocate(gpu, kernel.memories, CacheSizes({FULL: 16}))
    caches[0].fill_(torch.nan)  # what was never written must never be read
    options = {"device": device, "dtype": gpu.dtype}
    sinks = torch.randn(layer.heads, **options) if "sinks" in name else None
    sequences = [Sequence([]) for _ in blocks]
    for counts in STEPS:
        spans = []
        for sequence, table, count in zip(sequences, blocks, counts, strict=True):
            sequence.use_blocks(table)
            spans += [Span(sequence, sequence.num_computed_tokens, array("i", [0] * count), 1)] * bool(count)
            sequence.num_computed_tokens += count
        shapes = (layer.heads, layer.key_size), (layer.kv_heads, layer.key_size), (layer.kv_heads, layer.value_size)
        tensors = [torch.randn(n, sum(counts), size, **options).transpose(0, 1) for n, size in shapes]
        got = kernel(step := kernel.unpadded_step(spans, caches), 0, *tensors, sinks)
        expected = reference(Batch.of(spans, device), 0, *tensors, sinks)
        torch.testing.assert_close(got, expected, atol=max(2e-5, 4 * torch.finfo(gpu.dtype).eps), rtol=0)
    assert step.numbers["merges"][0, 0] > 0
