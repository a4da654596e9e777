"""Compiles every kernel that real models launch, for a GPU that is not here: `compiling.py TARGET CASE...`.

A case is a model of benchmarks/shapes.py, and after a colon its weights' format. The runner itself makes the launches,
on tensors without memory, so the kernels are specialised just as on a GPU. Each prints a line of JSON.
"""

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
from tsllm.runners.gpu.inputs import Bounds, StepShape
from tsllm.runners.gpu.kernels.sampling import REQUEST_FIELDS, sample
from tsllm.runners.gpu.model import GpuModel
from tsllm.runners.gpu.parts import Parts
from tsllm.runners.gpu.runner import GpuRunner
from tsllm.scheduling.cache_specs import FULL, STATE, WINDOW

# The target, its multiprocessors, the shared memory of a program, and its FP8.
TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), 108, 163 << 10, None),
    "sm_89": (GPUTarget("cuda", 89, 32), 128, 99 << 10, torch.float8_e4m3fn),
    "sm_90": (GPUTarget("cuda", 90, 32), 132, 227 << 10, torch.float8_e4m3fn),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 304, 64 << 10, torch.float8_e4m3fnuz),
}
STEP_SHAPES = (StepShape(1, False), StepShape(64, False), StepShape(256, False), StepShape(8192, True))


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
    return {"shared": compiled.metadata.shared, "registers": registers, "spilled": spilled}


def compile_launches(target, report):
    driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=int)
    triton.runtime.driver.set_active(driver)
    run, seen = JITFunction.run, set()

    def compile_only(kernel, *args, grid, warmup, **options):
        assert all(0 < size < limit for size, limit in zip(grid, (1 << 31, 1 << 16, 1 << 16), strict=False))
        compiled = run(kernel, *args, grid=grid, warmup=True, **options)
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            given = dict(zip(kernel.arg_names, args, strict=False)) | options
            sizes = {
                key: value
                for key, value in given.items()
                if key not in ("LEVELS", "PTX") and (key.isupper() or key.startswith("num_"))
            }
            report(compiled, {"kernel": kernel.fn.__name__, **resources(compiled), "sizes": sizes})

    JITFunction.run = compile_only


def launch_all(gpu, case):
    name, _, form = case.partition(":")
    config = SHAPES[name] | {"num_hidden_layers": 6}
    config |= {"layer_types": config["layer_types"][:6]} if "layer_types" in config else {}
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = random_checkpoint(Path(folder), config, form if form in ("int8", "int4", "fp8") else None)
    weights = DescribedWeights(checkpoint, None, keeps_fp8=bool(gpu.fp8))
    adapter = {
        matrix.weight.name: LowRank(
            *(tensor_of(torch.zeros(size).numpy()) for size in ((16, layout.inputs), (layout.outputs, 16))), 1
        )
        for matrix in weights.description.parts(Matrix)[1:8]
        if form == "adapters" and (layout := matrix.layout)
    }
    model = GpuModel(Parts(gpu, weights, adapters=[adapter] * bool(adapter)))
    runner = GpuRunner(model, Bounds(8192, 256, 256, 8192), CacheSizes({FULL: 100_000, WINDOW: 100_000, STATE: 512}))
    for shape in STEP_SHAPES:
        logits = runner.finish(shape, min(shape.tokens, 256)).logits
    for rows in (logits, logits.float()):
        sample(rows, gpu.empty(1, REQUEST_FIELDS, dtype=torch.float64), gpu.empty(1, dtype=torch.int32))


def main(name, *cases, report=lambda compiled, line: print(json.dumps(line), flush=True)):
    target, *limits = TARGETS[name]
    compile_launches(target, report)
    Weight.rows = lambda *_: ()
    torch.Tensor.data_ptr = lambda tensor: tensor.storage_offset() * tensor.itemsize
    for case in cases:
        launch_all(GpuDevice(torch.device("meta"), torch.bfloat16, target.backend, *limits), case)


if __name__ == "__main__":
    main(*sys.argv[1:])
