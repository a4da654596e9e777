"""Tensors as they are published, and adapters for them."""

import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from support.families import assert_serves_as, save_family
from support.models import copy_tokenizer, random_ids, smol_folder
from tsllm import LLM
from tsllm.archive.builder import Build, Recipe
from tsllm.bench.quality import all_logits
from tsllm.checkpoints.formats import safetensors
from tsllm.errors import ModelError
from tsllm.settings import Settings


def rewrite(folder, change):
    path = folder / "model.safetensors"
    save_file({name: tensor.contiguous().clone() for name, tensor in change(load_file(path)).items()}, path)


@pytest.mark.parametrize(
    ("family", "published"),
    [
        ("mixtral", "model.layers.0.block_sparse_moe.experts.3.w2.weight"),
        ("qwen3_moe", "model.layers.0.mlp.experts.3.up_proj.weight"),
        ("granitemoe", "model.layers.0.block_sparse_moe.input_linear.weight"),
        ("gemma3", "language_model.model.layers.0.mlp.up_proj.weight"),
    ],
)
def test_both_the_published_layout_and_that_of_the_modules_are_read(family, published, tmp_path):
    model = save_family(tmp_path, family)
    assert published in load_file(tmp_path / "model.safetensors")
    assert_serves_as(LLM(tmp_path, runner="native"), model)
    rewrite(tmp_path, lambda _: model.state_dict())
    assert_serves_as(LLM(tmp_path, runner="native"), model)


def test_experts_that_are_published_transposed(tmp_path):
    model = save_family(tmp_path, "qwen3_vl_moe")
    stored = {name: each.transpose(1, 2) if ".experts." in name else each for name, each in model.state_dict().items()}
    rewrite(tmp_path, lambda _: stored)
    assert_serves_as(LLM(tmp_path, runner="native"), model)


@pytest.mark.parametrize(
    ("family", "spare"),
    [
        ("glm4_moe", "model.layers.2.eh_proj.weight"),
        ("gemma4_text", "model.layers.3.self_attn.k_proj.weight"),
        ("qwen3_5", "mtp.layers.0.mlp.up_proj.weight"),
    ],
)
def test_tensors_that_a_family_carries_and_does_not_run(family, spare, tmp_path):
    model = save_family(tmp_path, family)
    rewrite(tmp_path, lambda stored: stored | {spare: torch.ones(3, 3)})
    assert_serves_as(LLM(tmp_path, runner="native"), model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stored, name: {key: value for key, value in stored.items() if key != name}, "have no .*experts.2.up"),
        (lambda stored, name: stored | {name: stored[name][:5]}, r"experts.2.up_proj.weight is F32 \[5, 64\]"),
        (lambda stored, name: stored | {name.replace(".2.", ".4."): stored[name]}, "experts.4.up_proj.* no place"),
    ],
)
def test_an_expert_that_does_not_fit_is_named(change, message, tmp_path):
    save_family(tmp_path, "qwen3_moe")
    rewrite(tmp_path, lambda stored: change(stored, "model.layers.1.mlp.experts.2.up_proj.weight"))
    with pytest.raises(ModelError, match=message):
        LLM(tmp_path)


@pytest.mark.parametrize("quantization", [None, "int4"])
@pytest.mark.parametrize("family", ["gpt_oss", "phi3", "qwen3_5_moe_text"])
def test_fused_tensors_may_be_read_in_pieces_of_any_size(family, quantization, tmp_path, monkeypatch):
    save_family(tmp_path, family)
    expected = all_logits(LLM(tmp_path, quantization=quantization), ids := random_ids(20))
    monkeypatch.setattr(safetensors, "_CHUNK_BYTES", 1800)
    np.testing.assert_array_equal(all_logits(LLM(tmp_path, quantization=quantization), ids), expected)


@pytest.mark.parametrize(
    ("family", "targets"),
    [("gemma3", ["q_proj", "up_proj"]), ("phi3", ["qkv_proj"]), ("qwen3_5", ["in_proj_z", "qkv"])],
)
def test_an_adapter_is_merged_into_the_decoder_and_its_towers_are_left_out_if_text_is_enough(family, targets, tmp_path):
    model = save_family(tmp_path / "model", family)
    copy_tokenizer(tmp_path / "model")
    tuned = get_peft_model(model, LoraConfig(r=2, lora_alpha=1, target_modules=targets, init_lora_weights=False))
    tuned.save_pretrained(tmp_path / "adapter")
    text_only = Settings(limit_mm_per_prompt=0)
    recipe = Recipe(str(tmp_path / "model"), "m", store=tmp_path, adapter=str(tmp_path / "adapter"), settings=text_only)
    assert_serves_as(LLM(Build(recipe).write(), runner="native"), tuned.eval())


def test_a_tied_head_that_differs_only_in_its_scales_stays_apart_in_an_archive(tmp_path):
    save_family(folder := tmp_path / "model", "llama", tie_word_embeddings=True)
    shutil.copy(smol_folder() / "tokenizer.json", folder)
    rewrite(folder, lambda stored: stored | {"lm_head.weight": 2 * stored["model.embed_tokens.weight"]})
    archive = Build(Recipe(str(folder), "m", store=tmp_path, settings=Settings(quantization="int8"))).write()
    expected = all_logits(LLM(folder, quantization="int8"), ids := random_ids(9))
    np.testing.assert_array_equal(all_logits(LLM(archive), ids), expected)
