import os
import subprocess
import sys
from array import array

import pytest
import torch

from support.models import ROOT
from tsllm.runners.hf.packed.attention import TorchAttention
from tsllm.runners.hf.packed.batch import Batch
from tsllm.runners.hf.packed.layers import AttentionCall
from tsllm.runners.hf.packed.triton_attention import TritonAttention
from tsllm.scheduling.sequence import Sequence, Span

LAYERS = {
    "grouped": AttentionCall(4, 2, 32, 32, 0.2, 0, 0.0, 0),
    "odd sizes": AttentionCall(3, 1, 24, 12, 0.2, 0, 0.0, 0),
    "window and cap": AttentionCall(2, 2, 16, 16, 0.5, 21, 1.5, 0),
    "many in a group, with sinks": AttentionCall(20, 1, 16, 16, 0.2, 70, 0.0, 0),
}
STEPS = [(75, 5, 0), (1, 66, 2), (1, 1, 1)]  # prefill, a mixture, and decoding, which splits the keys


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_it_agrees_with_plain_torch(name, dtype, device):
    if dtype == torch.bfloat16 and not (device.type == "cuda" and torch.cuda.is_bf16_supported()):
        pytest.skip("needs a GPU with bfloat16")
    torch.manual_seed(0)
    layer, blocks = LAYERS[name], torch.randperm(15).view(3, 5).tolist()
    kernel, reference = (kind([layer], 15, device, dtype) for kind in (TritonAttention, TorchAttention))
    for cache in kernel._caches[0]:
        cache.fill_(torch.nan)  # what was never written must never be read
    sinks = torch.randn(layer.heads, device=device, dtype=dtype) if "sinks" in name else None
    sequences = [Sequence([]) for _ in blocks]
    for counts in STEPS:
        spans = []
        for sequence, table, count in zip(sequences, blocks, counts, strict=True):
            sequence.use_blocks(table)
            spans += [Span(sequence, sequence.num_computed_tokens, array("i", [0] * count), 1)] * bool(count)
            sequence.num_computed_tokens += count
        shapes = (layer.heads, layer.key_size), (layer.kv_heads, layer.key_size), (layer.kv_heads, layer.value_size)
        tensors = [torch.randn(n, sum(counts), size, device=device, dtype=dtype).transpose(0, 1) for n, size in shapes]
        got, expected = (each(Batch.of(spans, device), 0, *tensors, sinks) for each in (kernel, reference))
        torch.testing.assert_close(got, expected, atol=max(2e-5, 4 * torch.finfo(dtype).eps), rtol=0)


COMPILE = """
import sys, triton
from triton.backends.compiler import GPUTarget
from tsllm.runners.hf.packed.layers import AttentionCall
from tsllm.runners.hf.packed.triton_attention import attend_kernel, kernel_constants, merge_kernel

target, binary, shared = {
    "sm_90": (GPUTarget("cuda", 90, 32), "cubin", 227),
    "gfx942": (GPUTarget("hip", "gfx942", 64), "hsaco", 64),
}[sys.argv[1]]

def build(kernel, types, constants):
    signature = dict(zip(kernel.arg_names, types.split() + ["constexpr"] * len(constants), strict=True))
    compiled = triton.compile(triton.compiler.ASTSource(kernel, signature, constants), target, {"num_stages": 2})
    assert compiled.asm[binary] and compiled.metadata.shared <= shared << 10
    print("compiled")

llama, gemma = AttentionCall(32, 8, 128, 128, 0.1, 0, 0.0, 0), AttentionCall(16, 2, 512, 512, 0.1, 1024, 50.0, 0)
for layer, decoding, sinks in ((llama, False, False), (llama, True, False), (gemma, False, True)):
    outputs = "*fp32 *fp32" if decoding else "*bf16 *bf16"
    constants = kernel_constants(layer, 2, decoding=decoding, sinks=sinks, split=decoding)
    build(attend_kernel, f"*bf16 *bf16 *bf16 *bf16 {outputs} *i64 *i64 fp32 i32", constants)
build(merge_kernel, "*fp32 *fp32 *bf16 i32", {"VALUE_SIZE": 128, "VALUE_WIDTH": 128, "MOST_SPLITS": 16})
"""


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_it_compiles_and_fits_the_shared_memory(target, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", COMPILE, target], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert result.stdout.count("compiled") == 4, result.stderr
