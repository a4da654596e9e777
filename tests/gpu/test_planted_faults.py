"""The check at load catches a fault in any kernel, and passes right kernels in every dtype.

Faults are planted in bfloat16, whose rounding hides the most. Each test runs the part of the check that must see it.
"""

import functools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from random_model import random_checkpoint

from support.families import BASE, NATIVE, save_family
from support.faults import plant
from support.gpus import open_gpu, weights_of
from tsllm.checkpoints.formats.safetensors import tensor_of
from tsllm.checkpoints.lora import LowRank
from tsllm.errors import UnsuitedError
from tsllm.models.blocks import Matrix
from tsllm.models.weights import DescribedWeights
from tsllm.runners.gpu.check import KernelCheck
from tsllm.runners.gpu.kernels import (
    activation,
    adapters,
    adjusting,
    attention,
    hyper_connections,
    indexer,
    latent_attention,
    mamba2,
    ngrams,
    norms,
    products,
    recurrent,
    rotary,
    routing,
    sampling,
    sparse_attention,
)
from tsllm.runners.gpu.kernels import weights as widening
from tsllm.runners.gpu.model import GpuModel
from tsllm.runners.gpu.parts import Parts
from tsllm.sampling import gpu_sampler_check
from tsllm.sampling.gpu_sampler_check import confirm_sampler

ONE_LAYER = {"num_hidden_layers": 1, "num_key_value_heads": 1}
ONE_DELTA_HEAD = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_key_head_dim": 16}
# A family, the changes to its configuration, and those to its attention.
MODELS = {
    "plain": ("qwen3", ONE_LAYER | {"vocab_size": 2500}, {"growth": 0.3, "growth_period": 300}),
    "sinks": ("gpt_oss", ONE_LAYER | {"layer_types": ["sliding_attention"]}, {"window": 300, "softcap": 30.0}),
    "adapters": ("llama", ONE_LAYER, {}),
    "images": ("llama", ONE_LAYER, {"looks_ahead": True}),
    "latent": ("mistral4", {"num_hidden_layers": 1, "first_k_dense_replace": 1}, {}),
    "latent adapters": ("deepseek_v3", {"num_hidden_layers": 1}, {}),
    "delta rule": ("qwen3_5_text", ONE_DELTA_HEAD | {"num_key_value_heads": 1}, {}),
    "sparse": ("qwen4_exp_text", {"num_key_value_heads": 1, "indexer_n_heads": 2, "indexer_budget": 256}, {}),
    "mamba": ("nemotron_h", {"hybrid_override_pattern": "M-", "mamba_num_heads": 2, "time_step_limit": (0.1, 1.0)}, {}),
    "convolution": ("lfm2", {"num_key_value_heads": 1}, {}),
    "groups": ("glm4_moe", ONE_LAYER | {"first_k_dense_replace": 0}, {}),
    "two branches": (
        "gemma4_text moe",
        {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
        {},
    ),
}
# Wide enough inside for a product's inputs to be split.
QUANTIZED = BASE | NATIVE["qwen3"] | ONE_LAYER | {"model_type": "qwen3", "hidden_size": 128, "intermediate_size": 1024}
QUANTIZED |= {"vocab_size": 2200}
LENGTH = 620
LARGE = {("plain", "Mlp"): 300, ("sinks", "Experts"): 300}  # tokens: the interpreter takes seconds over such steps


def small_adapters(weights):
    """Each changes a product by less than bfloat16's rounding does."""
    random = np.random.default_rng(0)
    shapes = {
        each.weight.name: each.weight.shape
        for each in weights.description.parts(Matrix)
        if "mlp" in each.weight.name or "kv_b" in each.weight.name
    }
    return [
        {
            name: LowRank(*(tensor_of(random.normal(0, 0.1, size)) for size in ((rank, inputs), (outputs, rank))), 0.01)
            for name, (outputs, inputs) in shapes.items()
        }
        for rank in (3, 19)
    ]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @functools.cache
    def weights_for(name):
        folder = tmp_path_factory.mktemp("model")
        if name in ("int8", "int4", "fp8"):
            return DescribedWeights(random_checkpoint(folder, QUANTIZED, name, 0.1), None, keeps_fp8=True)
        family, changes, scoring = MODELS[name]
        model = save_family(folder, family, **changes)
        if name == "delta rule":  # a random head may forget everything at once; a trained layer has heads that do not
            model.model.layers[0].linear_attn.A_log.data.fill_(-2)
            model.save_pretrained(folder)
        weights = weights_of(folder)
        weights.description = weights.description.with_attention(lambda block: replace(block, **scoring))
        return weights

    def load(name, dtype="bfloat16"):
        gpu, weights = open_gpu(dtype), weights_for(name)
        if name == "fp8" and not gpu.fp8:
            pytest.skip("needs a GPU with FP8")
        return GpuModel(Parts(gpu, weights, adapters=small_adapters(weights) if name.endswith("adapters") else ()))

    return load


def first_fault(model, *names, tokens=0):
    parts = [part for name, part in KernelCheck(model, LENGTH, tokens).parts() if name in names]
    assert parts
    return next((fault for part in parts for fault in part()), None)


# For a model, a part of the check and a module: each fault's name, the right source, and the wrong one.
FAULTS = {
    ("plain", "embedding", widening): [
        ("sampled tokens are not read", "tl.load(sampled - 1 - rows, rows < 0, 0)", "0"),
        (
            "the last rows are out of reach",
            "rows = tl.load(tokens + index, real, 0)",
            "rows = tl.minimum(tl.load(tokens + index, real, 0), 2047)",
        ),
    ],
    ("plain", "Mlp", activation): [
        (
            "every third row is zero",
            "x.to(out.dtype.element_ty)",
            "tl.where(rows % 3 == 2, 0.0, x).to(out.dtype.element_ty)",
        ),
        (
            "one row of a large step is zero",
            "x.to(out.dtype.element_ty)",
            "tl.where(rows == 290, 0.0, x).to(out.dtype.element_ty)",
        ),
        ("it is 5% too large", "x *= u + UP_OFFSET", "x *= 1.05 * u + UP_OFFSET"),
    ],
    ("sinks", "Experts", activation): [("no limit", "g = tl.minimum(g, LIMIT)", "pass")],
    ("plain", "norm", norms): [
        ("no eps", "/ WIDTH + eps", "/ WIDTH"),
        (
            "one channel is not added",
            "tl.load(stream + rows * WIDTH + columns, real, 0.0)",
            "tl.load(stream + rows * WIDTH + columns, real & (columns != 63), 0.0)",
        ),
        (
            "a lone norm drops its last row",
            "(runs < count) & (columns < WIDTH), runs",
            "(runs < count - 1) & (columns < WIDTH), runs",
        ),
    ],
    ("two branches", "norm", norms): [
        ("a branch's norm", "x += _rms(other, second_weight, second_eps, columns, WIDTH)", "x += other")
    ],
    ("plain", "Attention", rotary): [
        (
            "values miss their slot at a block's end",
            "v.to(cache.dtype.element_ty), real &",
            "v.to(cache.dtype.element_ty), real & (slot % PAGE < 15) &",
        ),
        (
            "a partner is not normed",
            "other *= factor * tl.load(weight + partners, dims < SIZE, 0.0)",
            "other *= factor",
        ),
    ],
    ("plain", "RoPE", rotary): [("queries do not grow", "q *= tl.load(growth + token, token < count, 0.0)", "pass")],
    ("plain", "Attention", attention): [
        ("it sees one token ahead", "seen[None, :] <= last_seen[:, None]", "seen[None, :] <= last_seen[:, None] + 1")
    ],
    ("latent", "LatentAttention", latent_attention): [
        ("the rotary key is not scored", "tl.trans(latents), scores,", "tl.trans(latents), scores * 0,"),
    ],
    ("latent", "RoPE", latent_attention): [("the wrong numbers are paired", "partners = own ^ 1", "pass")],
    ("latent", "long attention", latent_attention): [
        ("queries do not grow", "factor *= tl.load(growth + row)", "pass"),
        ("a split loses its last key", "tl.minimum(start + share, stop)", "tl.minimum(start + share - 1, stop)"),
    ],
    ("latent adapters", "adapter", latent_attention): [
        ("all heads have the first one's keys", "up + (ranks * HEADS + head) * INPUTS", "up + ranks * HEADS * INPUTS"),
    ],
    ("plain", "long attention", attention): [
        ("a split is dropped", "split < tl.load(merge + 1)", "split < tl.minimum(tl.load(merge + 1), 3)"),
        ("splits are not rescaled", "fade = tl.exp2(top - tl.max(top, 0))", "fade = tl.where(used, 1.0, 0.0)"),
        (
            "a split loses its last key",
            "stop = tl.minimum(start + share, stop)",
            "stop = tl.minimum(start + share - 1, stop)",
        ),
        ("earlier sums do not fade", "x * fade[:, None]", "x"),
        ("far blocks wrap around", "table + seen // PAGE", "table + seen // PAGE % 32"),
        (
            "a program takes only one tile",
            "tl.range(first_tile, tl.load(tiles), programs,",
            "tl.range(first_tile, tl.minimum(tl.load(tiles), programs), programs,",
        ),
    ],
    ("sinks", "long attention", attention): [
        (
            "it ignores its window",
            "    kv_head, first_query, dims =",
            "    window = 1 << 20\n    kv_head, first_query, dims =",
        ),
        (
            "the window is a key too wide",
            "seen[None, :] > (position + token - window)",
            "seen[None, :] >= (position + token - window)",
        ),
        ("the window is a key too narrow", "first_query // GROUP + 1 - window", "first_query // GROUP + 2 - window"),
        ("it reads the other table", "if TABLE > 0:", "if TABLE < 0:"),
        ("each split counts the sink", "tl.where(tl.load(tile + 5) == 0, 1.0, 0.0)", "1.0"),
        ("no soft cap", "if SOFTCAP > 0:", "if SOFTCAP < 0:"),
    ],
    ("images", "long attention", attention): [("an image is causal", "last_seen = tl.load(horizons + row)", "pass")],
    ("delta rule", "long attention", attention): [
        (
            "merged splits have no gate",
            "gate, gate_stride, out, tl.load(merge)",
            "None, gate_stride, out, tl.load(merge)",
        )
    ],
    ("groups", "Experts", routing): [
        ("the bias does not choose", "ranks += tl.load(choice_bias + experts, is_expert, 0.0)", "pass"),
        ("all groups are open", "if OPEN < GROUPS:", "if OPEN < 0:"),
        (
            "one token takes an expert twice",
            "ranks = tl.where(experts == best,",
            "ranks = tl.where((experts == best) & (tokens != 5),",
        ),
        ("one token is in no list", "is_routed = is_live &", "is_routed = is_live & (tokens != 40) &"),
        ("weights are not normalized", "if NORMALIZE:", "if not NORMALIZE:"),
        ("one token loses its second expert", "(weight != 0) &", "(weight != 0) & ((tokens != 9) | (choice == 0)) &"),
    ],
    ("sinks", "Experts", products): [
        ("every expert has the first's bias", "tl.load(bias + rows,", "tl.load(bias + columns,"),
        (
            "an expert's later tiles repeat its first",
            "members + expert * capacity + tokens",
            "members + expert * capacity + tokens % TOKENS",
        ),
    ],
    ("int8", "Mlp", products): [
        ("a split's sums are dropped", "for other in range(splits):", "for other in range(splits - 1):"),
        ("a split loses its last chunk", "split * share + share,", "split * share + share - (splits > 1),"),
    ],
    ("int8", "head", products): [
        (
            "late outputs are zero",
            "sums.to(out.dtype.element_ty), real",
            "tl.where(columns[:, None] < 2199, sums, 0.0).to(out.dtype.element_ty), real",
        )
    ],
    ("int8", "Mlp", widening): [
        (
            "scales of another row",
            "chunk_factors(scales, rows, real, number,",
            "chunk_factors(scales, rows ^ 1, real, number,",
        )
    ],
    ("int4", "Mlp", widening): [
        (
            "halves have each other's scales",
            "low * low_scales, high * high_scales",
            "low * high_scales, high * low_scales",
        )
    ],
    ("fp8", "Mlp", products): [
        ("inputs have the first row's scale", "tl.load(x_scales + sources)", "tl.load(x_scales + sources * 0)"),
        (
            "rounding clips its inputs",
            "tl.max(largest, 0), 1e-20) / LARGEST",
            "tl.max(largest, 0), 1e-20) / LARGEST / 4",
        ),
    ],
    ("adapters", "adapter", adapters): [
        (
            "a split of the inputs is dropped",
            "for split in tl.static_range(SPLITS):",
            "for split in tl.static_range(1, SPLITS):",
        ),
        (
            "ranks end at one tile",
            "for first_rank in range(0, rank, RANKS):",
            "for first_rank in range(0, RANKS, RANKS):",
        ),
        ("all rows have the first adapter", "tl.load(tile) * matrices +", "0 * matrices +"),
        (
            "a tile's last row is not narrowed",
            "rows * stride + columns, (rows >= 0) &",
            "rows * stride + columns, (rows >= 0) & (tl.arange(0, ROWS)[:, None] < 15) &",
        ),
    ],
    ("sparse", "hyper-connection", hyper_connections): [
        ("every stream has the first's norm", "runs % STREAMS * WIDTH + columns", "columns"),
        ("the second branch is dropped", "added += tl.load(second", "added += 0 * tl.load(second"),
    ],
    ("sparse", "NgramEmbedding", ngrams): [
        ("an n-gram is a token short", "age < lengths", "age < lengths - 1"),
        ("the gate loses its sign", "score < 0, -root", "score < 0, root"),
    ],
    ("sparse", "indexer", indexer): [("a group is cached early", "== GROUP_SIZE - 1)", "== GROUP_SIZE - 2)")],
    ("sparse", "choice", indexer): [
        ("a head's score may be negative", '"ieee"), 0.0), 0)', '"ieee"), -1.0), 0)'),
        ("the last group has no score", "(tl.load(positions + row) + 1) //", "(tl.load(positions + row) - 3) //"),
    ],
    ("sparse", "long attention", sparse_attention): [
        ("the unfinished group is not seen", "GROUP_SIZE + length % GROUP_SIZE", "GROUP_SIZE + length % 2"),
        ("splits are not rescaled", "fade = tl.exp2(top - tl.max(top, 0))", "fade = tl.where(used, 1.0, 0.0)"),
    ],
    ("convolution", "ShortConv", recurrent): [
        ("the state is not read", "tl.where(source < 0, -KEPT, 0)", "-KEPT"),
        ("every store saves the span's end", "last = tl.load(stores + 2 * store) +", "last = count +"),
    ],
    ("mamba", "Mamba2", mamba2): [
        ("the state is not read", "if source >= 0:", "if source < -1:"),
        ("no decay", "state * tl.exp(-rate * step)", "state"),
        ("every head has the first group's B and C", "head // (HEADS // GROUPS) * STATE_SIZE", "0"),
        ("draft tokens enter the state", "number < num_stores, count)", "number < num_stores - 1, count)"),
        ("every group has the first one's norm", "tl.load(weight + channels,", "tl.load(weight + channels % WIDTH,"),
    ],
    ("mamba", "Mlp", activation): [("the ReLU is not squared", "g * tl.maximum(g, 0.0)", "tl.maximum(g, 0.0)")],
    ("delta rule", "DeltaRule", recurrent): [
        ("the state is not read", "if source >= 0:", "if source < -1:"),
        ("no decay", "state *= tl.exp(-rate * softplus)", "pass"),
        (
            "draft tokens enter the state",
            "until = tl.load(store, number < num_stores, count)",
            "until = tl.load(store, number < num_stores - 1, count)",
        ),
    ],
}
CASES = [(*where, *fault) for where, faults in FAULTS.items() for fault in faults]
SAMPLING_FAULTS = {
    "top_k keeps a token too many": ("temperature, top_k, False", "temperature, top_k + 1, False"),
    "top_k keeps a token too few": ("temperature, top_k, False", "temperature, top_k - 1, False"),
    "no top_p": ("if top_p < 1:", "if top_p < 0:"),
    "no min_p": ("tl.load(request + 5) * _UNITS", "tl.load(request + 5) * 0"),
    "no temperature": ("tl.exp((x - top) / temperature)", "tl.exp(x - top)"),
    "the last token is out of reach": ("ids < vocab", "ids < vocab - 1"),
    "greedy forgets its block": ("first + index, token", "index, token"),
    "tokens go to the program's place": ("tl.load(request + 1).to(tl.int32)", "tl.program_id(0)"),
}
ADJUSTING_FAULTS = {
    "a mask's bits are reversed": ("octets >> (ids & 7)", "octets >> (7 - (ids & 7))"),
    "all rows have the first mask": ("mask * tl.cdiv(vocab, 8)", "0"),
    "all rows have the first counts": ("slot.to(tl.int64) * vocab", "0"),
    "draft tokens do not count": ("tl.load(tokens + draft), 2, 0)", "tl.load(tokens + draft), 0, 0)"),
    "presence counts the prompt": ("(seen > 1)", "(seen > 0)"),
    "a negative logit is divided": ("x * factor)", "x / factor)"),
    "a biased token has no penalty": ("_penalized(biased, listed, real, request, tokens, counts, vocab)", "biased"),
    "only the first entries apply": ("_whole(request, 7), _LISTED)", "_whole(request, 7), 2 * _LISTED)"),
    "only the first bans apply": ("_whole(request, 9), _LISTED)", "_whole(request, 9), 2 * _LISTED)"),
}


@pytest.mark.parametrize(
    ("name", "part", "module", "right", "wrong"),
    [pytest.param(*case[:3], *case[4:], id=f"{case[0]}, {case[1]}: {case[3]}") for case in CASES],
)
def test_a_planted_fault_is_caught(name, part, module, right, wrong, load, monkeypatch, tmp_path):
    model = load(name)
    plant(monkeypatch, tmp_path, module, right, wrong)
    assert "kernels differ from the reference" in (first_fault(model, part, tokens=LARGE.get((name, part), 0)) or "")


@pytest.mark.parametrize("fault", SAMPLING_FAULTS)
def test_a_planted_fault_in_sampling_is_caught(fault, device, monkeypatch, tmp_path):
    plant(monkeypatch, tmp_path, sampling, *SAMPLING_FAULTS[fault])
    with pytest.raises(UnsuitedError, match="sampling kernel differs"):
        confirm_sampler(torch.zeros((1, 4200), dtype=torch.bfloat16, device=device))


@pytest.mark.parametrize("fault", ADJUSTING_FAULTS)
def test_a_planted_fault_in_biases_and_penalties_is_caught(fault, device, monkeypatch, tmp_path):
    monkeypatch.setattr(gpu_sampler_check, "CHECKED", gpu_sampler_check.CHECKED[:1])
    plant(monkeypatch, tmp_path, adjusting, *ADJUSTING_FAULTS[fault])
    with pytest.raises(UnsuitedError, match="biases and penalties differs"):
        confirm_sampler(torch.zeros((1, 4200), dtype=torch.bfloat16, device=device))


def test_every_module_of_kernels_has_faults():
    planted = {module.__name__.rpartition(".")[2] for _, _, module in FAULTS}
    planted |= {"sampling", "adjusting", "sizes", "__init__"}
    assert planted == {path.stem for path in Path(sampling.__file__).parent.glob("*.py")}


@pytest.mark.parametrize(("name", "part"), dict.fromkeys(where[:2] for where in FAULTS))
def test_the_same_parts_pass_without_a_fault(name, part, load):
    assert first_fault(load(name), part, tokens=LARGE.get((name, part), 0)) is None


@pytest.mark.parametrize(("name", "dtype"), [("sinks", "float16"), ("adapters", "float16")])
def test_right_kernels_pass_the_whole_check(name, dtype, load):
    KernelCheck(load(name, dtype), LENGTH).confirm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("vocab", [7, 4200])
def test_the_right_sampler_passes(vocab, dtype, device):
    confirm_sampler(torch.zeros((1, vocab), dtype=dtype, device=device))


def test_weights_that_magnify_rounding_raise_no_alarm_and_hide_no_fault(tmp_path, monkeypatch):
    """Some published models have biases in their keys that are hundreds of times the rest."""
    reference = save_family(tmp_path, "qwen2", **ONE_LAYER)
    with torch.no_grad():
        reference.model.layers[0].self_attn.k_proj.bias[7::8] = 300
    reference.save_pretrained(tmp_path)
    model = GpuModel(Parts(open_gpu("bfloat16"), weights_of(tmp_path)))
    assert first_fault(model, "Attention") is None
    plant(monkeypatch, tmp_path, attention, "= x / total[:, None],", "= x * 1.05 / total[:, None],")
    assert "Attention kernels differ" in first_fault(model, "Attention", "long attention")
