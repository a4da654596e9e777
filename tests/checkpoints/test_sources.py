"""Pickles, adapters, revisions and models with code of their own."""

import os
import shutil
from pathlib import Path

import httpx
import huggingface_hub
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

from support.families import assert_serves_as, save_family
from support.models import SMOL, copy_tokenizer, edit_json, save_tiny, smol_folder
from tsllm import LLM
from tsllm.archive.builder import Build, Recipe
from tsllm.checkpoints.hub.sources import find_checkpoint
from tsllm.errors import ModelError, SettingsError
from tsllm.settings import Settings


def build(folder, **options):
    copy_tokenizer(folder)
    return Build(Recipe(str(folder), "m", store=folder / "store", zipped=False, **options)).write()


@pytest.mark.parametrize(("family", "shards", "zipped"), [("qwen2", 1, True), ("gpt2", 2, True), ("opt", 1, False)])
def test_pytorch_model_bin(family, shards, zipped, tmp_path):
    model = save_family(tmp_path, family, **({"num_key_value_heads": 2} if family == "qwen2" else {}))
    (tmp_path / "model.safetensors").unlink()
    tensors, where = model.to(torch.bfloat16).state_dict(), {}
    for index in range(shards):
        name, keys = f"pytorch_model{f'-{index}' * (shards > 1)}.bin", list(tensors)[index::shards]
        torch.save({key: tensors[key] for key in keys}, tmp_path / name, _use_new_zipfile_serialization=zipped)
        where |= dict.fromkeys(keys, name)
    if shards > 1:
        (index := tmp_path / "pytorch_model.bin.index.json").write_text("{}")
        edit_json(index, weight_map=where, metadata={})
    archive = build(tmp_path)
    assert not list(archive.rglob("*.bin"))
    expected = type(model).from_pretrained(tmp_path, dtype=torch.float32, attn_implementation="eager")
    assert_serves_as(LLM(archive, dtype="float32"), expected)


def test_a_pickle_that_would_run_code_is_refused(tiny, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    shutil.copy(tiny / "config.json", tmp_path)
    torch.save({"x": Payload()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelError, match="could run code"):
        LLM(tmp_path)
    assert not (tmp_path / "ran").exists()


def save_adapter(model, folder, **options):
    tuned = get_peft_model(model, LoraConfig(r=4, lora_alpha=6, **options))
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, tuned.parameters()):
            parameter.add_(torch.randn_like(parameter) * 0.1)
    tuned.save_pretrained(folder)
    return tuned.eval()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("native", {"target_modules": "all-linear", "use_rslora": True, "alpha_pattern": {"q_proj": 20}}),
        ("native", {"target_modules": ["embed_tokens", "v_proj"]}),
        ("native", {"target_modules": ["o_proj"], "use_dora": True, "modules_to_save": ["lm_head"]}),
        ("native", {"target_modules": ["q_proj", "down_proj"], "lora_bias": True}),
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True, "lora_bias": True}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "bias": "all"}),
        ("gemma3", {"target_modules": ["q_proj"], "rank_pattern": {"layers.0.self_attn.q_proj": 2}}),
    ],
)
def test_an_adapter_is_merged(family, options, tmp_path):
    folder = tmp_path / "base"
    model = save_tiny(folder, tie_word_embeddings=True) if family == "native" else save_family(folder, family)
    tuned = save_adapter(model, tmp_path / "adapter", **options)
    text_only = Settings(limit_mm_per_prompt=0)
    assert_serves_as(LLM(build(folder, adapter=str(tmp_path / "adapter"), settings=text_only)), tuned)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("prefix", ["", "base_model.model.", "module.base_model.model."])
def test_an_adapter_with_the_keys_of_a_state_dict(prefix, tmp_path):
    options = {"target_modules": ["embed_tokens", "v_proj"], "modules_to_save": ["lm_head"]}
    tuned = save_adapter(save_tiny(tmp_path / "base"), tmp_path / "adapter", **options)
    own = {key: value for key, value in tuned.state_dict().items() if "lora_" in key or "lm_head" in key}
    renamed = {prefix + key.removeprefix("base_model.model."): value.clone() for key, value in own.items()}
    save_file(renamed, tmp_path / "adapter/adapter_model.safetensors")
    assert_serves_as(LLM(build(tmp_path / "base", adapter=str(tmp_path / "adapter"))), tuned)


def test_a_leftover_value_head(tmp_path):
    model = save_tiny(tmp_path)
    head = {"v_head.summary.weight": torch.ones(1, 72), "v_head.summary.bias": torch.ones(1)}
    save_file({key: value.clone() for key, value in model.state_dict().items()} | head, tmp_path / "model.safetensors")
    llm = LLM(build(tmp_path))
    assert llm.model.runner_name == "native"
    assert_serves_as(llm, model)


@pytest.mark.parametrize(
    ("base", "changes", "message"),
    [
        ({"hidden_size": 48}, {}, r"of shape \[72, 48\]"),
        ({"num_hidden_layers": 3}, {}, "layers.2.* does not have"),
        ({}, {"peft_type": "IA3"}, "IA3"),
        ({}, {"init_lora_weights": "pissa"}, "pissa"),
    ],
)
def test_an_adapter_that_does_not_fit(base, changes, message, tiny, tmp_path):
    save_adapter(save_tiny(tmp_path / "other", **base), tmp_path / "adapter", target_modules=["q_proj"])
    edit_json(tmp_path / "adapter/adapter_config.json", **changes)
    with pytest.raises(ModelError, match=message):
        build(shutil.copytree(tiny, tmp_path / "base"), adapter=str(tmp_path / "adapter"))


OWN_CODE = """
import pathlib
from transformers import LlamaConfig, LlamaForCausalLM
pathlib.Path({marker!r}).touch()

class MyConfig(LlamaConfig):
    model_type = "mine"

class Mine(LlamaForCausalLM):
    config_class = MyConfig
"""


def test_a_models_own_code_runs_only_when_asked(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    model, marker = save_tiny(folder := tmp_path / "model"), tmp_path / "ran"
    (folder / "mine.py").write_text(OWN_CODE.format(marker=str(marker)))
    auto_map = {"AutoConfig": "mine.MyConfig", "AutoModelForCausalLM": "mine.Mine"}
    edit_json(folder / "config.json", model_type="mine", architectures=["Mine"], auto_map=auto_map)
    with pytest.raises(ModelError, match="--trust-remote-code"):
        build(folder)
    assert not marker.exists()
    archive = build(folder, settings=Settings.parse({"trust_remote_code": True}))
    with pytest.raises(ModelError, match="--trust-remote-code"):
        LLM(archive)
    assert_serves_as(LLM(archive, trust_remote_code=True), model)


@pytest.mark.parametrize("weights", ["model.safetensors", "pytorch_model.bin"])
def test_only_one_format_of_the_weights_is_downloaded(weights, hub):
    model = save_tiny(hub.folder)
    torch.save(model.state_dict(), hub.folder / "pytorch_model.bin")
    if weights != "model.safetensors":
        (hub.folder / "model.safetensors").unlink()
    assert find_checkpoint("owner/model").folder.name == hub.commit
    assert hub.fetched == {"config.json", "generation_config.json", weights}


def test_revisions(tiny):
    commit = smol_folder().name
    assert find_checkpoint(SMOL, revision=commit).folder.name == commit
    with pytest.raises(ModelError, match="revision 'no-such-branch'"):
        find_checkpoint(SMOL, revision="no-such-branch")
    with pytest.raises(SettingsError, match="applies to a hub id"):
        find_checkpoint(Path(tiny), revision="main")


def test_a_gated_model_says_how_to_log_in(hub, monkeypatch):
    def refuse(*arguments, **options):
        response = httpx.Response(401, request=httpx.Request("GET", "http://127.0.0.1/"))
        raise huggingface_hub.errors.GatedRepoError("gated", response=response)

    (hub.folder / "config.json").touch()
    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(ModelError, match="hf auth login"):
        find_checkpoint("owner/gated")
