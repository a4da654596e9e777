"""What PEFT can train and save, under --lora and --adapter. Each gives PEFT's result, or is refused by name."""

import dataclasses
import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForSequenceClassification

from support.embedders import QUERY, TEXTS, in_order, save_embedder, save_sentence_model
from support.families import assert_serves_as, save_family
from support.loras import save_lora
from support.models import copy_tokenizer, edit_json, random_ids, save_tiny
from support.vision_models import asking, noise, save_vision_model
from tsllm import LLM, SamplingParams
from tsllm.archive.builder import Build, Recipe
from tsllm.archive.reader import Archive
from tsllm.checkpoints import lora_config
from tsllm.checkpoints.lora import Adapter
from tsllm.errors import ModelError
from tsllm.gateway.control.given_loras import with_loras
from tsllm.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
WEIGHTS = "adapter_model.safetensors"


def merged(folder, **settings):
    """The model in folder/base, with the adapter in folder/a merged in."""
    if not (folder / "base/tokenizer.json").exists():
        copy_tokenizer(folder / "base")
    options = {"store": folder, "zipped": False, "adapter": str(folder / "a"), "settings": Settings.parse(settings)}
    return LLM(Build(Recipe(str(folder / "base"), "m", **options)).write())


def beside(folder, **settings):
    return LLM(folder / "base", lora_modules={"a": folder / "a"}, **settings)


def assert_lora_serves_as(llm, model):
    ids = torch.tensor(random_ids(20))
    (output,) = llm.generate(ids.tolist(), SamplingParams(max_tokens=1, prompt_logprobs=0), lora="a")
    with torch.no_grad():
        expected = model(input_ids=ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    np.testing.assert_allclose([each.logprob for each in output.prompt_logprobs], expected, atol=3e-4)


def test_every_key_of_pefts_config_is_accounted_for():
    kinds = lora_config.READ_KEYS, lora_config.HARMLESS_KEYS, lora_config.REFUSED_KEYS
    for field in dataclasses.fields(LoraConfig):
        assert sum(field.name in keys for keys in kinds) == 1, field.name


@pytest.mark.parametrize(
    "options",
    [
        {"init_lora_weights": "mica"},
        {"init_lora_weights": "nora"},
        {"velora_config": {"num_groups": 2}},
        {"monteclora_config": {"num_samples": 2}},
        {"layers_to_transform": [1], "target_modules": ["q_proj"], "exclude_modules": ["k_proj"], "lora_dropout": 0.5},
        {"bias": "all"},  # of which this model has none
    ],
    ids=lambda options: str(next(iter(options.items()))),
)
def test_options_that_leave_the_base_plus_a_product(options, tmp_path):
    tuned = save_lora(tmp_path / "a", save_tiny(tmp_path / "base"), **options)
    assert_lora_serves_as(beside(tmp_path), tuned)
    assert_serves_as(merged(tmp_path), tuned)


@pytest.mark.parametrize("bias", ["lora_only", "all"])
@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_trained_biases_are_merged_and_never_dropped(family, bias, tmp_path):
    tuned = save_lora(tmp_path / "a", save_family(tmp_path / "base", family), bias=bias)
    with pytest.raises(ModelError, match=r"--lora a: It holds a trained .*\.bias.*--adapter"):
        beside(tmp_path)
    assert_serves_as(merged(tmp_path), tuned)


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_saved_copy_of_the_head_must_be_the_models(quantization, tmp_path):
    save_lora(tmp_path / "a", save_tiny(tmp_path / "base"), target_modules=["lm_head"])
    copy_tokenizer(tmp_path / "base")
    recipe = Recipe(str(tmp_path / "base"), "m", store=tmp_path, settings=Settings(quantization=quantization))
    archive, loras = Archive(Build(recipe).write()), {"a": str(tmp_path / "a")}
    stored, name = load_file(tmp_path / "a" / WEIGHTS), "base_model.model.lm_head.base_layer.weight"
    stored[name] = stored[name].bfloat16()
    save_file(stored, tmp_path / "a" / WEIGHTS)
    assert with_loras(archive, loras).lora_names == ["a"]
    stored[name][7] = stored[name].mean(0)  # as for a token that was added before training
    save_file(stored, tmp_path / "a" / WEIGHTS)
    with pytest.raises(ModelError, match=r"trained lm_head\.weight"):
        with_loras(archive, loras)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ],
    ids=["embedding", "tied embedding", "whole embedding", "tied whole embedding"],
)
def test_a_tied_head_follows_as_it_does_in_peft(options, tmp_path):
    tuned = save_lora(tmp_path / "a", save_tiny(tmp_path / "base", tie_word_embeddings=True), **options)
    assert_serves_as(merged(tmp_path), tuned)


def test_the_model_and_not_the_flag_says_which_matrices_are_transposed(tmp_path):
    tuned = save_lora(tmp_path / "a", save_family(tmp_path / "base", "gpt2"), target_modules=["c_proj", "lm_head"])
    assert_serves_as(merged(tmp_path), tuned)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_text", "gemma3"])
def test_patterns_match_the_names_that_peft_saw(family, tmp_path):
    base = save_family(tmp_path / "base", family)
    first, second, *_ = (name for name, _ in base.named_modules() if name.endswith("up_proj"))
    options = {"alpha_pattern": {f"^{first}": 20}, "rank_pattern": {f"^{second}": 1}, "target_modules": ["up_proj"]}
    tuned = save_lora(tmp_path / "a", base, spread=0.03, **options)
    assert_lora_serves_as(beside(tmp_path), tuned)
    assert_serves_as(merged(tmp_path), tuned)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("idefics3", {"bias": "all"}),
        ("llava", {"target_modules": ["q_proj", "patch_embedding"], "modules_to_save": ["multi_modal_projector"]}),
        (
            "qwen3_5",
            {"target_modules": ["qkv", "proj", "linear_fc2"], "alpha_pattern": {"visual.blocks.0.attn.qkv": 9}},
        ),
        ("gemma4", {}),
    ],
)
def test_changes_to_a_vision_tower_are_merged(family, options, tmp_path):
    base, processor = save_vision_model(tmp_path / "base", family)
    tuned = save_lora(tmp_path / "a", base, spread=0.03, **options)
    chat = [asking(image := noise(50, 40), "What is this?")]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    with torch.no_grad():
        inputs = processor(text=[text], images=[image], add_special_tokens=False, return_tensors="pt")
        expected = tuned(**inputs).logits[0, -1].log_softmax(-1)
    (output,) = merged(tmp_path).chat(chat, SamplingParams(max_tokens=1, temperature=0, logprobs=0))
    assert output.logprobs[0].logprob == pytest.approx(expected[output.token_ids[0]].item(), abs=2e-4)
    with pytest.raises(ModelError, match=r"outside the language model.*--adapter"):
        beside(tmp_path)


def test_changes_to_a_tower_that_will_not_run_are_refused(tmp_path):
    save_lora(tmp_path / "a", save_family(tmp_path / "base", "gemma3"), target_modules=["q_proj"])
    with pytest.raises(ModelError, match=r"changes model\.vision_tower.*no images.*limit_mm_per_prompt to 0"):
        merged(tmp_path)


@pytest.mark.parametrize("family", ["bert", "mpnet"])
def test_a_sentence_transformers_adapter_that_targets_dense(family, tmp_path):
    folder, _ = save_sentence_model(tmp_path, family)
    model = SentenceTransformer(str(folder.rename(tmp_path / "base")), device="cpu")
    model.add_adapter(LoraConfig(r=2, target_modules=["dense"], init_lora_weights=False))
    model.save(str(tmp_path / "a"), create_model_card=False)
    assert any("pooler" in name for name in Adapter(tmp_path / "a").names)
    np.testing.assert_allclose(merged(tmp_path).embed(TEXTS), model.encode(TEXTS), atol=2e-5)
    if family == "bert":
        np.testing.assert_allclose(beside(tmp_path).embed(TEXTS, lora="a"), model.encode(TEXTS), atol=2e-5)
    edit_json(tmp_path / "a/1_Pooling/config.json", pooling_mode="cls")
    with pytest.raises(ModelError, match="saved with other pooling than this model has"):
        merged(tmp_path)


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_a_rerankers_pooler_and_classifier_are_merged(family, tmp_path):
    base = AutoModelForSequenceClassification.from_pretrained(save_embedder(tmp_path / "base", family, scores=True))
    options = {"target_modules": ["dense"], "task_type": "SEQ_CLS", "bias": "all"}
    save_lora(tmp_path / "a", base, **options)
    PeftModel.from_pretrained(base, tmp_path / "a").merge_and_unload().save_pretrained(tmp_path / "peft")
    for path in (tmp_path / "base").glob("tokenizer*"):
        shutil.copy(path, tmp_path / "peft")
    expected = in_order(LLM(tmp_path / "peft").rerank(QUERY, TEXTS))
    np.testing.assert_allclose(in_order(merged(tmp_path).rerank(QUERY, TEXTS)), expected, atol=1e-5)
    with pytest.raises(ModelError, match="--adapter"):
        beside(tmp_path)


Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("config", "more", "message"),
    [
        ({"kasa_config": {"beta": 1}}, {}, "kasa_config set to"),
        ({"use_novel": True}, {}, "use_novel, a key that tsllm does not know"),
        ({"r": 4}, {}, "has rank 3, and its adapter_config.json calls for 4"),
        ({"use_dora": True}, {}, "lacks .*lora_magnitude_vector"),
        ({}, {f"{Q_PROJ}.lora_magnitude_vector": (72,)}, "has .*lora_magnitude_vector, which .* has no place for"),
        ({}, {f"{Q_PROJ}.lora_A.bias": (3,)}, r"lora_A\.bias"),
        ({}, {f"{Q_PROJ}.lora_A.other.weight": (3, 72)}, "Save one adapter alone"),
        ({}, {f"{Q_PROJ}.lora_E": (3, 1)}, "lora_E, which this model does not have"),
        ({}, {"base_model.model.v_head.weight": (1, 72)}, "v_head.weight, which this model does not have"),
    ],
)
@pytest.mark.parametrize("load", [merged, beside])
def test_no_key_and_no_tensor_goes_unused(load, config, more, message, tmp_path):
    save_lora(tmp_path / "a", save_tiny(tmp_path / "base"), target_modules=["q_proj"])
    edit_json(tmp_path / "a/adapter_config.json", **config)
    for path in (tmp_path / "a" / WEIGHTS, tmp_path / "base/model.safetensors"):
        ones = {name: torch.ones(shape) for name, shape in more.items()}
        if path.name != WEIGHTS:  # the model's files may hold a module that does not run
            ones = {"v_head.weight": torch.ones(1, 72)}
        save_file(load_file(path) | ones, path)
    with pytest.raises(ModelError, match=message):
        load(tmp_path)


def test_an_adapter_in_the_models_own_folder_is_not_passed_over(tmp_path):
    tuned = save_lora(tmp_path / "base", save_tiny(tmp_path / "base"))
    with pytest.raises(ModelError, match="holds an adapter beside the model's weights"):
        LLM(tmp_path / "base")
    (tmp_path / "a").symlink_to("base")
    assert_serves_as(merged(tmp_path), tuned)
