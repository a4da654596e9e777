"""A key of config.json that a family does not read is harmless, because transformers does not read it either."""

import copy
import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from support.config_reads import INERT, keys_of_transformers, keys_of_tsllm
from support.families import BASE, NATIVE, YARN, assert_serves_as, save_family
from tsllm import LLM
from tsllm.errors import ModelError, UnsuitedError
from tsllm.models.registry import all_families, describe


def saved_config(family):
    options = copy.deepcopy(NATIVE[family])
    config = AutoConfig.for_model(family.split()[0], **(options if "text_config" in options else BASE | options))
    return json.loads(config.to_json_string())


def overlooked_keys(family):
    saved = saved_config(family)
    factory = AutoModelForImageTextToText if "text_config" in saved else AutoModelForCausalLM
    pairs = zip(keys_of_transformers(saved, factory), keys_of_tsllm(saved), strict=True)
    return {key for theirs, ours in pairs for key in theirs - ours if not INERT.fullmatch(key)}


@pytest.mark.parametrize("family", NATIVE)
def test_every_key_that_transformers_reads_is_used_or_refused(family):
    assert overlooked_keys(family) == set()


@pytest.mark.parametrize(
    ("family", "key"),
    [
        ("llama", "mlp_bias"),  # of a module
        ("lfm2", "block_ff_dim"),  # an older spelling, which the configuration's class converts
        ("mixtral", "num_experts"),  # an alias
        ("granite", "logits_scaling"),  # read only in the forward pass
    ],
)
def test_a_family_that_overlooks_a_key_is_caught(family, key, monkeypatch):
    whole = all_families()[family]

    def forgetful(b):
        description = whole.describe(b)
        b.config.read.remove(key)
        return description

    monkeypatch.setitem(all_families(), family, replace(whole, describe=forgetful))
    assert overlooked_keys(family) == {key}


def with_keys(folder, family, keys, **changes):
    model = save_family(folder, family, **changes)
    config = json.loads((folder / "config.json").read_text())
    for key, value in keys.items():
        (config if key == "architectures" else config.get("text_config", config))[key] = value
    (folder / "config.json").write_text(json.dumps(config))
    return model


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3_5", {"output_gate_type": "swish", "mamba_ssm_dtype": "float32", "mlp_only_layers": []}),
        ("qwen3_moe", {"qkv_bias": False, "use_qk_norm": True, "shared_expert_intermediate_size": 0}),
        ("llama", {"novel_option": 2, "rope_interleaved": True, "layer_types": ["full_attention"] * 2}),
        ("llama", {"architectures": ["FSDPLlamaForCausalLM"], "sliding_window": 256}),
        ("ministral", {"architectures": ["MistralForCausalLM"], "attention_bias": True}),
        ("qwen3_vl", {"sliding_window": 8, "use_sliding_window": False, "max_window_layers": 2}),
    ],
)
def test_other_keys_change_nothing(family, keys, tmp_path):
    model = with_keys(tmp_path, family, keys)
    with LLM(tmp_path) as llm:
        assert llm.model.runner_name == "native"
        assert_serves_as(llm, model)


def test_the_first_release_of_lfm3_means_proportional_rope_by_default(tmp_path):
    ropes = saved_config("lfm3")["rope_parameters"]
    ropes["full_attention"]["rope_type"] = "default"
    model = with_keys(tmp_path, "lfm3", {"rope_parameters": ropes})
    with LLM(tmp_path, runner="native") as llm:
        assert_serves_as(llm, model)


def test_a_qwen_for_a_million_tokens_stops_where_it_would_need_dual_chunk_attention():
    chunks = {"chunk_size": 128, "local_size": 16, "original_max_position_embeddings": 128}
    assert describe(saved_config("qwen2") | {"dual_chunk_attention_config": chunks}).max_positions == 128


def test_yarn_ignores_attn_factor_as_in_transformers(tmp_path):
    model = with_keys(tmp_path, "qwen3", {"architectures": ["Qwen3Model"]}, rope_parameters=YARN | {"attn_factor": 0.8})
    with LLM(tmp_path, runner="native") as llm:
        assert_serves_as(llm, model)


def test_granite_vision_scales_its_logits(tmp_path):
    text = BASE | NATIVE["granite"] | {"model_type": "granite"}
    model = save_family(tmp_path, "llava_next", text_config=text)
    with LLM(tmp_path, runner="native") as llm:
        assert_serves_as(llm, model)


@pytest.mark.parametrize(
    "keys",
    [{"sliding_window": 8}, {"layer_types": ["sliding_attention"] * 2}, {"attention_chunk_size": 8},
     {"kv_sharing_modes": ["own", "reuse"]}, {"per_layer_config": {"1": {"intermediate_size": 8}}}],
)  # fmt: skip
def test_the_keys_that_the_cache_of_transformers_reads_for_any_model_are_refused(keys):
    with pytest.raises(UnsuitedError, match=next(iter(keys))):
        describe(saved_config("llama") | keys)


def test_a_value_that_only_other_engines_implement_is_refused_unless_a_runner_is_named(tmp_path, caplog):
    model = with_keys(tmp_path, "qwen3_5", {"output_gate_type": "sigmoid"})
    with pytest.raises(ModelError, match=r"output_gate_type: 'sigmoid'.* runner=native"):
        LLM(tmp_path)
    with LLM(tmp_path, runner="native") as llm:
        assert_serves_as(llm, model)
    assert "output_gate_type: 'sigmoid', which is ignored" in caplog.text


@pytest.mark.parametrize(
    ("family", "key", "tensor"), [("mistral", "attention_bias", "q_proj.bias"), ("qwen2", "qk_norm", "q_norm.weight")]
)
def test_a_key_that_adds_tensors_is_caught_by_them(family, key, tensor, tmp_path):
    with_keys(tmp_path, family, {key: True})
    file = tmp_path / "model.safetensors"
    save_file(load_file(file) | {f"model.layers.0.self_attn.{tensor}": torch.ones(16)}, file)
    with pytest.raises(ModelError, match=tensor):
        LLM(tmp_path)
