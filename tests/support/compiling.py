"""Compiles every kernel that real models launch, for GPUs that are not here: `compiling.py TARGET,TARGET... CASE...`.

A case is a model of benchmarks/shapes.py, and after a colon its weights' format; or a layer of the packed runner. The
runner itself makes the launches, on tensors without memory, so the kernels are specialised just as on a GPU. Each
prints a line of JSON. A target that ends in ":dot" gets only the kernels that use tensor cores.
"""

import functools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from random_model import random_checkpoint
from shapes import SHAPES
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tsllm.checkpoints.formats.safetensors import tensor_of
from tsllm.checkpoints.lora import LowRank
from tsllm.checkpoints.quantization import Weight
from tsllm.models.blocks import Matrix
from tsllm.models.weights import DescribedWeights
from tsllm.runners.base import CacheSizes
from tsllm.runners.gpu.device import GpuDevice
from tsllm.runners.gpu.dummy_batches import DummyBatch
from tsllm.runners.gpu.inputs import Bounds, StepShape
from tsllm.runners.gpu.kernels.adjusting import ADJUSTMENT_FIELDS, adjust
from tsllm.runners.gpu.kernels.sampling import REQUEST_FIELDS, sample
from tsllm.runners.gpu.model import GpuModel
from tsllm.runners.gpu.parts import Parts
from tsllm.runners.gpu.runner import GpuRunner
from tsllm.runners.gpu.step import allocate
from tsllm.runners.hf.packed.gpu_runner import TritonAttention
from tsllm.runners.hf.packed.layers import AttentionCall
from tsllm.scheduling.cache_specs import FULL, STATE, WINDOW

# The target, its multiprocessors, the shared memory of a program, and its FP8.
TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 108, 163 << 10, None),
    "sm_89": (GPUTarget("cuda", 89, 32), 128, 99 << 10, torch.float8_e4m3fn),
    "sm_90": (GPUTarget("cuda", 90, 32), 132, 227 << 10, torch.float8_e4m3fn),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 304, 64 << 10, torch.float8_e4m3fnuz),
}
STEP_SHAPES = (StepShape(1, False), StepShape(64, False), StepShape(256, False), StepShape(8192, True))
PACKED_LAYERS = {
    "every option": AttentionCall(32, 4, 192, 128, 0.1, 1024, 50.0, 0, has_sinks=True),
    "DeepSeek-V3": AttentionCall(128, 128, 192, 128, 0.1, 0, 0.0, 0),
    "Phi-2": AttentionCall(32, 32, 80, 80, 0.1, 0, 0.0, 0),
    "Gemma-2-9B": AttentionCall(16, 8, 256, 256, 0.1, 4096, 50.0, 0),
    "wide heads": AttentionCall(16, 2, 512, 512, 0.1, 1024, 50.0, 0, has_sinks=True),
}
_RUN = JITFunction.run


def resources(compiled):
    if "amdgcn" in compiled.asm:
        registers, spilled = (
            int(re.search(rf"\.{key}:\s*(\d+)", compiled.asm["amdgcn"])[1])
            for key in ("vgpr_count", "private_segment_fixed_size")
        )
    else:
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(compiled.asm["cubin"])
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    products = sorted(set(re.findall(r"\b(wgmma|mma)\.(?:mma_async|sync)", compiled.asm.get("ptx", ""))))
    return {"shared": compiled.metadata.shared, "registers": registers, "spilled": spilled, "products": products}


def compile_launches(target, report, *, only_dot):
    """Triton keeps compiled kernels by device, so each target counts as another."""
    driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: target.arch)
    driver.get_current_stream = lambda _: 0
    triton.runtime.driver.set_active(driver)
    seen = set()

    def compile_only(kernel, *args, grid, warmup, **options):
        assert all(0 < size < limit for size, limit in zip(grid, (1 << 31, 1 << 16, 1 << 16), strict=False))
        if only_dot and "tl.dot(" not in kernel.src:
            return
        compiled = _RUN(kernel, *args, grid=grid, warmup=True, **options)
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            given = dict(zip(kernel.arg_names, args, strict=False)) | options
            sizes = {
                key: value
                for key, value in given.items()
                if key not in ("LEVELS", "PTX") and (key.isupper() or key.startswith("num_"))
            }
            report({"kernel": kernel.fn.__name__, **resources(compiled), "sizes": sizes})

    JITFunction.run = compile_only


@functools.cache
def checkpoint_of(name, form):
    config = SHAPES[name] | {"num_hidden_layers": 6}
    config |= {"layer_types": config["layer_types"][:6]} if "layer_types" in config else {}
    with tempfile.TemporaryDirectory() as folder:
        return random_checkpoint(Path(folder), config, form if form in ("int8", "int4", "fp8") else None)


def launch_all(gpu, case):
    name, _, form = case.partition(":")
    weights = DescribedWeights(checkpoint_of(name, form), None, keeps_fp8=bool(gpu.fp8))
    adapter = {
        matrix.weight.name: LowRank(
            *(tensor_of(torch.zeros(size).numpy()) for size in ((16, layout.inputs), (layout.outputs, 16))), 1
        )
        for matrix in weights.description.parts(Matrix)[1:8]
        if form == "adapters" and (layout := matrix.weight.layout)
    }
    model = GpuModel(Parts(gpu, weights, adapters=[adapter] * bool(adapter)))
    runner = GpuRunner(model, Bounds(8192, 256, 256, 8192), CacheSizes({FULL: 100_000, WINDOW: 100_000, STATE: 512}))
    for shape in STEP_SHAPES:
        logits = runner.finish(shape._replace(adapters=model.needs.adapters), min(shape.tokens, 256)).logits
    requests, masks = gpu.empty(1, ADJUSTMENT_FIELDS, dtype=torch.float64), gpu.empty(1, dtype=torch.uint8)
    for rows in (logits, adjust(logits, requests, masks, *[gpu.empty(1, dtype=torch.int32)] * 3)):
        sample(rows, gpu.empty(1, REQUEST_FIELDS, dtype=torch.float64), gpu.empty(1, dtype=torch.int32))


def launch_packed_attention(gpu, case):
    layer = PACKED_LAYERS[case]
    attention = TritonAttention(gpu, [layer])
    caches = allocate(gpu, attention.memories, CacheSizes({FULL: 100_000}))
    step = attention.unpadded_step(DummyBatch([300, 1], 200).whole(), caches)
    sizes = (layer.heads, layer.key_size), (layer.kv_heads, layer.key_size), (layer.kv_heads, layer.value_size)
    attention(step, 0, *(gpu.empty(301, *size) for size in sizes), gpu.empty(layer.heads) if layer.has_sinks else None)


def say(target, line):
    print(json.dumps({"target": target} | line), flush=True)


def main(targets, *cases):
    Weight.rows = lambda *_: ()
    torch.Tensor.data_ptr = lambda tensor: tensor.storage_offset() * tensor.itemsize
    for name, _, only in (each.partition(":") for each in targets.split(",")):
        target, *limits = TARGETS[name]
        compile_launches(target, functools.partial(say, name), only_dot=only == "dot")
        for case in cases:
            launch = launch_packed_attention if case in PACKED_LAYERS else launch_all
            launch(GpuDevice(torch.device("meta"), torch.bfloat16, target.backend, *limits), case)


if __name__ == "__main__":
    main(*sys.argv[1:])
