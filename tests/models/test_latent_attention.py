"""Latent attention, beyond what test_described_families.py asks of every family."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from support.families import BASE, NATIVE, assert_serves_as, save_family
from support.models import edit_json, random_ids, reference_logits
from support.packers import fp8, publish
from support.published import assert_as_close_as_int8
from tsllm import LLM, SamplingParams
from tsllm.bench.quality import all_logits
from tsllm.errors import UnsuitedError
from tsllm.models.registry import describe
from tsllm.native.runtime import instruction_sets

# Tokens straddle the groups of 48 queries, a latent is more than one tile of values, and prompts pass two segments.
WIDE = {"num_attention_heads": 20, "num_key_value_heads": 20, "kv_lora_rank": 96, "qk_rope_head_dim": 40}
WIDE |= {"first_k_dense_replace": 2, "max_position_embeddings": 1024}
IDS = random_ids(560)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("latent")
    return folder, reference_logits(save_family(folder, "deepseek_v3", **WIDE), IDS)


@pytest.mark.parametrize(("kv_format", "most"), [("float32", 1e-4), ("float16", 0.01), ("int16", 0.01), ("int8", 0.1)])
def test_each_kv_cache_on_each_instruction_set(kv_format, most, wide):
    folder, expected = wide
    for name in instruction_sets():
        with LLM(folder, kv_cache_dtype=kv_format, instruction_set=name) as llm:
            errors = (all_logits(llm, IDS) - expected).std(-1) / expected.std(-1)
        assert errors.max() < most, name


@pytest.mark.parametrize("kv_format", ["float16", "int16", "int8"])
def test_the_bits_do_not_depend_on_the_steps_or_the_threads(kv_format, wide):
    """Few queries take a task for each segment, and many take one for each group."""
    results = []
    for tokens, threads in ((600, 1), (37, 3), (1, 2), (255, 9)):
        with LLM(wide[0], quantization="int8", kv_cache_dtype=kv_format, max_num_batched_tokens=tokens, max_num_seqs=1,
                 num_threads=threads) as llm:  # fmt: skip
            results.append(all_logits(llm, IDS))
    for other in results[1:]:
        np.testing.assert_array_equal(other, results[0])


def test_a_token_caches_one_latent_and_one_rotary_key(tmp_path):
    save_family(tmp_path, "deepseek_v3", kv_lora_rank=512, qk_rope_head_dim=64, num_hidden_layers=3)
    with LLM(tmp_path, kv_cache_dtype="float16") as llm:
        assert llm.model.plan.footprint.block_bytes == 16 * 3 * (512 + 64) * 2
        assert llm.model.engine.runner._plan.caches[0][1].blocks().shape[1] == llm.model.plan.footprint.block_bytes


def test_adapters_give_pefts_logits_in_a_shared_batch(tmp_path):
    pytest.importorskip("peft")
    from support.loras import save_lora

    base = save_family(tmp_path / "base", "deepseek_v3", first_k_dense_replace=2, kv_lora_rank=40)
    parts = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
    options = {"all": {"target_modules": parts}, "up": {"target_modules": ["kv_b_proj"], "r": 19}}
    models = {name: save_lora(tmp_path / name, base, **own) for name, own in options.items()} | {None: base}
    loras, ids = {name: tmp_path / name for name in options}, random_ids(61)
    with torch.no_grad():
        logits = [model(input_ids=torch.tensor([ids])).logits[0, :-1] for model in models.values()]
    expected = np.stack([each.log_softmax(-1)[range(60), ids[1:]] for each in logits])

    def scores(**settings):
        with LLM(tmp_path / "base", lora_modules=loras, **settings) as llm:
            outputs = llm.generate([ids] * 3, SamplingParams(max_tokens=1, prompt_logprobs=0), lora=[*models])
        return np.array([[each.logprob for each in output.prompt_logprobs] for output in outputs])

    for settings in (
        {"runner": "reference"},
        {"num_threads": 9},
        *({"instruction_set": n} for n in instruction_sets()),
    ):
        np.testing.assert_allclose(scores(**settings), expected, atol=2e-4, err_msg=str(settings))
    errors = np.abs(scores(quantization="int8") - expected).mean(1)
    assert errors.max() < 2 * errors[2] < np.abs(expected[:2] - expected[2]).mean(1).min()


def test_block_fp8_with_the_publishers_keys(tmp_path):
    original, folder = tmp_path / "original", tmp_path / "published"
    save_family(original, "deepseek_v3", attention_bias=False, v_head_dim=16)
    publish(original, folder, fp8(weight_block_size=(32, 32), scale_fmt="ue8m0"))
    scaling = json.loads((folder / "config.json").read_text())["rope_parameters"]
    keys = {"rope_parameters": None, "rope_theta": scaling.pop("rope_theta"), "scoring_func": "sigmoid", "ep_size": 1}
    keys |= {"rope_scaling": {"type": scaling.pop("rope_type"), **scaling}, "topk_method": "noaux_tc"}
    edit_json(
        folder / "config.json", **keys, auto_map={"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    )
    model = AutoModelForCausalLM.from_pretrained(original, attn_implementation="eager", experts_implementation="eager")
    assert_as_close_as_int8(folder, model, tmp_path, runner="native")


def test_mistral_4_has_fp8_experts_stacked_within_a_wrapper(tmp_path):
    model = save_family(tmp_path, "mistral3", text_config=BASE | NATIVE["mistral4"] | {"model_type": "mistral4"})
    tensors, own = {}, model.state_dict()
    for name, tensor in own.items():
        published = name.replace("model.language_model", "language_model.model")
        if "language_model.layers" in name and tensor.ndim > 1 and not name.endswith("gate.weight"):
            scale = tensor.abs().amax((-2, -1), keepdim=tensor.ndim == 3) / 448
            tensors[published] = (tensor / scale).to(torch.float8_e4m3fn)
            tensor.copy_(tensors[published].float() * scale)
            stem = published.removesuffix("weight") if tensor.ndim == 2 else f"{published}_"
            tensors |= {f"{published}_scale_inv": scale, f"{stem}activation_scale": torch.ones(tensor.shape[:-2])}
        else:
            tensors[published] = tensor.clone()
    save_file(tensors, tmp_path / "model.safetensors")
    scheme = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None, "dequantize": False}
    edit_json(tmp_path / "config.json", quantization_config=scheme)
    with LLM(tmp_path, runner="reference", limit_mm_per_prompt=0) as llm:
        assert_serves_as(llm, model, tolerance=0.08)


@pytest.mark.parametrize("runner", ["native", "packed"])
@pytest.mark.parametrize(
    ("family", "model_type", "name"),
    [("deepseek_v3", "kimi_k2", "DeepseekV3ForCausalLM"), ("kimi_k25", "kimi_k25", "KimiK25ForConditionalGeneration")],
)
def test_kimi_needs_none_of_its_own_code(family, model_type, name, runner, tmp_path):
    model = save_family(tmp_path, family)
    code = {"AutoConfig": "configuration_kimi.Config", "AutoModelForCausalLM": f"modeling_kimi.{name}"}
    edit_json(tmp_path / "config.json", model_type=model_type, architectures=[name], auto_map=code)
    with LLM(tmp_path, runner=runner, limit_mm_per_prompt=0) as llm:
        assert_serves_as(llm, model)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [({"kv_lora_rank": 2048}, "kv_lora_rank is over"), ({"num_experts_per_tok": 5}, "more experts than their groups")],
)
def test_what_the_blocks_lack_goes_to_transformers(keys, reason, wide):
    with pytest.raises(UnsuitedError, match=reason):
        describe(json.loads((wide[0] / "config.json").read_text()) | keys)
