"""Each format of weights, in each size of tile, against the floats that it stands for."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from support.gpus import HAS_GPU, open_gpu
from tsllm.checkpoints.formats.safetensors import Tensor, tensor_of
from tsllm.checkpoints.parameters import Layout, Parameter, Slot
from tsllm.checkpoints.quantization import INT4_LEVELS, ROUNDING_LEVELS, Weight
from tsllm.checkpoints.quantized.coded import FP4_LEVELS, SIGNED_LEVELS
from tsllm.models.blocks import Matrix
from tsllm.runners.gpu.kernels.products import Groups, Multiplier
from tsllm.runners.gpu.kernels.weights import int4_code, int8_code, look_up
from tsllm.runners.gpu.packing import Cut, pack

DTYPES = ["float32", "float16", *["bfloat16"] * HAS_GPU]  # the interpreter has no bfloat16
# The format, its inputs, those that share a scale, and what else its weight has.
FORMATS = {
    "floats": (None, 1100, 0, {}),
    "int8": ("int8", 1056, 96, {}),
    "int8 in wide groups": ("int8", 1024, 256, {}),
    "int4": ("int4", 1056, 32, {}),
    "MXFP4": ("int4", 1024, 32, {"levels": FP4_LEVELS}),
    "int4 with offsets": ("int4", 1024, 128, {"levels": SIGNED_LEVELS}),
    "fp8": ("fp8", 1024, 128, {}),
}


def loaded(gpu, name, outputs, count=1, **part):
    """A random matrix on the GPU, its floats, and its bias."""
    form, inputs, group, more = FORMATS[name]
    if form == "fp8" and not gpu.fp8:
        pytest.skip("needs a GPU with FP8")
    random, rows = np.random.default_rng(0), count * outputs
    floats, bias = (
        random.normal(0, 0.03, (rows, inputs)).astype(np.float32),
        random.normal(0, 1, rows).astype(np.float32),
    )
    weight = Weight("w", tensor_of(floats))
    if form:
        values = random.integers(0, 256, (rows, inputs // 2 if form == "int4" else inputs), np.uint8)
        values = {"int8": values.view(np.int8), "int4": values, "fp8": np.where(values & 127 == 127, 128, values)}[form]
        kind = {"int8": "I8", "int4": "U8", "fp8": "F8_E4M3"}[form]
        largest = (
            448 if form == "fp8" else np.abs(more.get("levels", ROUNDING_LEVELS if form == "int4" else [127])).max()
        )
        scales = random.uniform(0.02, 0.1, (rows, inputs // group, *[2] * ("offsets" in name))) / largest
        stored = Tensor(kind, values.shape, lambda start, stop: values[start:stop].copy())
        weight = Weight("w", stored, form, tensor_of(scales, "F32" if form == "fp8" else "F16"), **more)
        floats = weight.widen(values, weight.scales.read(), inputs)
    slot = Slot(("w",), (rows, inputs), layout := Layout(count, outputs, inputs), weight)
    weights = SimpleNamespace(slot=lambda _: slot, bias=lambda _: bias)
    packed = pack(gpu, weights, None, [Cut(Matrix(Parameter("w", slot.shape, layout)), **part)])
    return packed, torch.tensor(floats).view(count, outputs, inputs), torch.tensor(bias).view(count, outputs)


def noise(gpu, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(gpu.device, gpu.dtype)


def assert_near(got, expected, gpu, *, is_rounded=False):
    allowed = 0.06 if is_rounded else max(1e-5, 2 * torch.finfo(gpu.dtype).eps)
    assert ((got.float().cpu() - expected).norm(dim=1) / expected.norm(dim=1)).max() < allowed


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FORMATS)
def test_a_product_in_each_tile_with_its_inputs_split_or_not(name, dtype):
    gpu = open_gpu(dtype)
    (packed, floats, bias), multiply = loaded(gpu, name, 70), Multiplier(gpu)
    for tokens in (3, 3, 33, *[130] * (dtype != "float32")):  # the second finds the counters as the first left them
        x = noise(gpu, tokens, packed.inputs)
        expected = x.float().cpu() @ floats[0].T + bias
        assert_near(multiply(packed, x)[:, :70], expected, gpu, is_rounded=name == "fp8" and tokens > 32)


@pytest.mark.parametrize("name", FORMATS)
def test_a_table_gives_its_rows_also_for_tokens_that_are_still_on_the_gpu(name):
    gpu = open_gpu(DTYPES[-1])
    packed, floats, _ = loaded(gpu, name, 50)
    tokens, sampled = (torch.tensor(each, dtype=torch.int32, device=gpu.device) for each in ([49, -2, 0, -1], [-1, 7]))
    assert_near(look_up(gpu, packed, tokens, sampled, 3), 3 * floats[0, [49, 7, 0, 0]], gpu)


@pytest.mark.parametrize("name", FORMATS)
def test_a_ranks_rows_and_columns(name, gpu):
    packed, floats, _ = loaded(gpu, name, 40, rows=np.array([5, 6, 30]), columns=range(384, 640))
    x = noise(gpu, 2, 256)
    assert_near(Multiplier(gpu)(packed, x)[:, :3], x.cpu() @ floats[0, [5, 6, 30], 384:640].T, gpu)


@pytest.mark.parametrize("name", ["floats", "int4", "fp8"])
@pytest.mark.parametrize("counts", [(0, 19, 1), (150, 0, 70)], ids=str)
def test_experts_get_their_own_rows(name, counts):
    gpu, rows = open_gpu(DTYPES[-1]), sum(counts)
    packed, floats, bias = loaded(gpu, name, 16, 3)
    order, members = torch.randperm(rows, generator=torch.Generator().manual_seed(0)), torch.full((3, rows), 1 << 30)
    x, expected = noise(gpu, rows // 2, packed.inputs), torch.zeros(rows, 16)
    for expert, own in enumerate(order.split(counts)):
        members[expert, : len(own)] = own
        expected[own] = x.float().cpu()[own // 2] @ floats[expert].T + bias[expert]
    groups = Groups(*(each.to(gpu.device, torch.int32) for each in (torch.tensor(counts), members)), rows)
    assert_near(Multiplier(gpu)(packed, x, groups), expected, gpu, is_rounded=name == "fp8" and rows > 100)


def run_ptx(code, given, dtype):
    """The few instructions that the kernels' own PTX has, as NVIDIA's manual defines them, on arrays of registers."""
    registers = given | {"%lanemask_lt": np.uint64(0x7FFFFFFF)}

    def halves(word):
        return torch.from_numpy(np.atleast_1d(word).astype(np.uint32)).view(dtype).view(-1, 2)

    def permute(a, b, picks):
        assert not (picks & 0x8888).any()  # which would copy signs
        return sum(((b << 32 | a) >> 8 * (picks >> 4 * i & 7) & 255) << 8 * i for i in range(4))

    operations = {
        **dict.fromkeys(("mov", "cvt"), lambda a: a),
        "and": np.bitwise_and,
        "or": np.bitwise_or,
        "shr": np.right_shift,
        "prmt": permute,
        "lop3": lambda a, b, c, table: {0xEA: a & b | c}[int(table)],
        "fma": lambda a, b, c: (halves(a).float() * halves(b) + halves(c)).to(dtype).view(torch.uint32)[:, 0].numpy(),
    }
    for line in code.strip("{ }").split(";")[1:-1]:
        name, target, *sources = re.split(r"[ ,]+", line.strip())
        assert not name.startswith("fma") or name.endswith(".bf16x2" if dtype == torch.bfloat16 else ".f16x2")
        values = [registers[each] if each in registers else np.uint64(int(each, 0)) for each in sources]
        registers[target] = operations[name.partition(".")[0]](*values)
    return [halves(registers[name]).float().numpy() for name in ("$0", "$1") if name not in given]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_ptx_widens_every_pair_of_bytes(dtype):
    pairs = np.arange(1 << 16, dtype=np.uint64)
    octets = pairs.astype("<u2").view(np.uint8).reshape(-1, 2)
    assert np.array_equal(run_ptx(int8_code(dtype), {"$1": pairs}, dtype)[0], octets.view(np.int8))
    for levels in (ROUNDING_LEVELS, INT4_LEVELS, FP4_LEVELS, SIGNED_LEVELS):
        low, high = run_ptx(int4_code(levels, dtype), {"$2": pairs}, dtype)
        assert np.array_equal([low, high], [np.array(levels)[octets & 15], np.array(levels)[octets >> 4]])
