"""Adapters that requests choose among, against PEFT."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel

from support.commands import run_tsllm
from support.embedders import TEXTS, save_embedder
from support.families import save_family
from support.loras import save_lora
from support.models import SMOL, edit_json, random_ids, save_tiny, smol_folder
from support.replies import answer
from tsllm import LLM, SamplingParams
from tsllm.archive.builder import Build, Recipe
from tsllm.errors import ModelError, RequestError, SettingsError
from tsllm.loading.loras import _check_base
from tsllm.native.runtime import instruction_sets
from tsllm.protocols.hooks import Hooks
from tsllm.protocols.served import Served
from tsllm.protocols.service import TextService
from tsllm.settings import Settings

SCORED = SamplingParams(max_tokens=5, temperature=0, ignore_eos=True, logprobs=0, prompt_logprobs=0)
SMALL = {"max_num_batched_tokens": 32, "max_model_len": 128}


def errors_against(llm, models):
    """Every adapter and the base in one batch, each with two prompts. Gives each one's errors in log-probability."""
    names = [*models] * 2
    prompts = [random_ids(9 + 7 * i, seed=i) for i in range(len(names))]
    errors = {name: [] for name in models}
    for name, prompt, output in zip(names, prompts, llm.generate(prompts, SCORED, lora=names), strict=True):
        ids = torch.tensor(prompt + output.token_ids)
        with torch.no_grad():
            expected = models[name](input_ids=ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        errors[name] += (
            (torch.tensor([each.logprob for each in (*output.prompt_logprobs, *output.logprobs)]) - expected)
            .abs()
            .tolist()
        )
    return errors


@pytest.mark.parametrize(
    "settings",
    [
        *({"instruction_set": name} for name in instruction_sets()),
        *({"runner": name} for name in ("reference", "packed", "sequential")),
    ],
    ids=lambda settings: next(iter(settings.values())),
)
def test_each_adapter_gives_pefts_logits_in_a_shared_batch(settings, tuned):
    folder, models, loras = tuned
    errors = errors_against(LLM(folder / "base", lora_modules=loras, **SMALL | settings), models)
    assert max(map(max, errors.values())) < 2e-4


@pytest.mark.parametrize("settings", [{"quantization": "int8"}, {"quantization": "int4"}, {"dtype": "bfloat16"}])
def test_on_rounded_weights_an_adapter_is_as_near_as_the_base_is(settings, tuned):
    folder, models, loras = tuned
    llm = LLM(folder / "base", lora_modules=loras, **settings)
    means = {name: np.mean(errors) for name, errors in errors_against(llm, models).items()}
    assert max(means.values()) < 2 * means[None]
    ids, reference = random_ids(50), LLM(folder / "base", lora_modules=loras, runner="reference", **settings)
    got, expected, base = (
        np.array([each.logprob for each in model.generate(ids, SCORED, lora=name)[0].prompt_logprobs])
        for model, name in ((llm, "all"), (reference, "all"), (reference, None))
    )
    assert np.abs(got - expected).mean() < 0.2 * np.abs(base - expected).mean()


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("phi3", "all-linear"),
        ("lfm2", ["in_proj", "out_proj", "w1", "w2"]),
        ("gemma4_text", "all-linear"),
        ("granitemoehybrid", ["in_proj", "input_linear", "output_linear"]),
        ("nemotron_h moe", r".*(in|q|latent|shared_experts\.\w+)_proj"),
        ("qwen3_5_moe_text", r".*(self_attn|linear_attn|shared_expert)\.[a-z_]*proj[a-z_]*|.*shared_expert_gate"),
        (
            "qwen4_exp_text",
            r".*(index_qk_proj|weight_down|weight_up|inject_weight|key_proj|value_proj)",
        ),
        ("gemma3", r".*language_model.*(q|up)_proj"),
        ("gpt2", ["c_attn", "c_fc", "c_proj"]),
    ],
)
def test_fused_and_other_matrices_of_each_kind_of_block(family, targets, tmp_path):
    base = save_family(tmp_path / "base", family)
    models = {
        None: base,
        "a": save_lora(tmp_path / "a", base, spread=0.03, target_modules=targets, fan_in_fan_out=family == "gpt2"),
    }
    errors = errors_against(LLM(tmp_path / "base", lora_modules={"a": tmp_path / "a"}, **SMALL), models)
    assert max(map(max, errors.values())) < 3e-4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_adapter_of_sixteen_bits_is_held_as_it_is(dtype, tuned, tmp_path):
    folder, models, _ = tuned
    model = save_lora(tmp_path, models[None], r=8)
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.to(dtype).float() if "lora_" in name else parameter.data
    path = tmp_path / "adapter_model.safetensors"
    save_file({name: tensor.to(dtype) for name, tensor in load_file(path).items()}, path)
    assert max(errors_against(LLM(folder / "base", lora_modules={"a": tmp_path}), {"a": model})["a"]) < 2e-4


def test_an_embedder_takes_adapters_too(tmp_path):
    base = AutoModel.from_pretrained(save_embedder(tmp_path / "base", "bert"))
    model = save_lora(tmp_path / "a", base, target_modules=["query", "intermediate.dense"])
    llm = LLM(tmp_path / "base", pooling="mean", lora_modules={"a": tmp_path / "a"})
    with torch.no_grad():
        expected = model(torch.tensor([llm.encode(TEXTS[0], add_special_tokens=True)])).last_hidden_state.mean(1)
    np.testing.assert_allclose(llm.embed(TEXTS[:2], lora=["a", None])[:1], expected, atol=1e-5)


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_bits_do_not_depend_on_the_batch_and_no_prefix_crosses_adapters(quantization, tuned):
    folder, models, loras = tuned
    prompt, params = random_ids(70), SamplingParams(max_tokens=9, temperature=0, logprobs=3, ignore_eos=True)
    llm = LLM(folder / "base", lora_modules=loras, quantization=quantization, speculation="ngram")
    alone = [llm.generate(prompt, params, lora=name)[0] for name in models]
    assert [output.num_cached_tokens for output in alone] == [0] * len(models)
    assert len({tuple(each.logprob for each in output.logprobs) for output in alone}) == len(models)
    again = llm.generate([prompt] * 3 * len(models), params, lora=[*models] * 3)
    assert [(each.logprobs, each.num_cached_tokens) for each in again] == [(each.logprobs, 64) for each in alone] * 3
    assert LLM(folder / "base", quantization=quantization).generate(prompt, params)[0].logprobs == alone[0].logprobs


def test_memory_grows_by_the_adapters_own_size(tmp_path):
    base = save_tiny(tmp_path / "base", hidden_size=192, intermediate_size=320, head_dim=32)
    save_lora(tmp_path / "a", base, r=4)
    size = sum(tensor.nbytes for tensor in load_file(tmp_path / "a" / "adapter_model.safetensors").values())
    plain, llm = LLM(tmp_path / "base").model, LLM(tmp_path / "base", lora_modules={"a": tmp_path / "a"}).model
    assert llm.plan.footprint.weight_bytes - plain.plan.footprint.weight_bytes == size
    assert size <= llm.engine.runner.adapters.loaded[1].memory.nbytes <= size * 1.02


def test_an_archive_carries_its_adapters_and_a_request_names_one(tuned, tmp_path):
    folder, models, loras = tuned
    flags = [part for name, path in loras.items() for part in ("--lora", f"{name}={path}")]
    assert run_tsllm("build", folder / "base", "--output", tmp_path / "m.mar", *flags).returncode == 0
    assert "LoRA      all, head, mixed, two" in run_tsllm("inspect", tmp_path / "m.mar").stdout
    llm = LLM(tmp_path / "m.mar")
    assert max(map(max, errors_against(llm, models).values())) < 2e-4

    service = TextService(Served(llm.model, llm.settings, "llm", "1.0", Hooks()))

    def post(route, **body):
        return json.loads(answer(llm, service, body, route))

    assert [(card["id"], card.get("parent")) for card in post("v1/models")["data"][:2]] == [
        ("llm", None),
        ("all", "llm"),
    ]
    assert post("v1/models/two")["id"] == "two"
    for name in (None, "llm", "two"):
        expected = llm.generate([5, 6, 7], SCORED, lora=None if name == "llm" else name)[0]
        reply = post("v1/completions", model=name, prompt=[5, 6, 7], max_tokens=5, temperature=0, logprobs=0)
        assert reply["model"] == (name or "llm")
        assert reply["choices"][0]["logprobs"]["token_logprobs"] == [each.logprob for each in expected.logprobs]
        assert post("", model=name, instances=[{"prompt": [5, 6, 7], "max_tokens": 5}])["predictions"] == [
            expected.text
        ]
    for name in ("tow", ["two"]):
        with pytest.raises(RequestError, match="Its adapters are all, head, mixed, two") as caught:
            post("v1/completions", model=name, prompt="a")
        assert caught.value.status == 404


@pytest.mark.parametrize(
    ("base", "options", "message"),
    [
        ({"hidden_size": 48}, {}, r"--lora a: The adapter is for a .* of shape .* Give the original model"),
        ({"num_hidden_layers": 3}, {}, r"changes model\.layers\.2\..*which this model does not have"),
        ({}, {"use_dora": True}, "magnitude_vector, which is more than a low-rank change.*--adapter"),
        ({}, {"modules_to_save": ["norm"]}, "norm.weight, which is more than a low-rank change"),
        ({}, {"target_modules": ["embed_tokens"]}, "lora_embedding_., which is more than"),
        ({}, {"r": 513}, "rank is 513, and the limit is 512"),
    ],
)
def test_an_adapter_that_does_not_suit_is_refused_at_build(base, options, message, tuned, tmp_path):
    save_lora(tmp_path / "a", save_tiny(tmp_path / "other", **base), **options)
    settings = Settings.parse({"lora_modules": {"a": tmp_path / "a"}})
    with pytest.raises(ModelError, match=message):
        Build(Recipe(str(tuned[0] / "base"), "m", store=tmp_path, settings=settings))


def test_an_adapter_for_a_model_of_the_same_shape_is_refused_by_name(tmp_path):
    factors = {"lora_A": torch.zeros(2, 576), "lora_B": torch.zeros(576, 2)}
    stored = {f"base_model.model.model.layers.0.self_attn.q_proj.{name}.weight": x for name, x in factors.items()}
    save_file(stored, tmp_path / "adapter_model.safetensors")
    (config := tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    edit_json(config, base_model_name_or_path="HuggingFaceTB/SmolLM2-135M")
    with pytest.raises(ModelError, match=f"trained on HuggingFaceTB/SmolLM2-135M, and this model is {SMOL}"):
        Build(Recipe(SMOL, "m", store=tmp_path, settings=Settings.parse({"lora_modules": {"a": tmp_path}})))
    for same in (
        "unsloth/SmolLM2-135M-Instruct-bnb-4bit",
        "someone/smollm2-135m-instruct-GPTQ-Int4",
        str(smol_folder()),
        "/data/m",
        "",
    ):
        _check_base(same, SMOL)


def test_names_are_checked(tuned, tmp_path):
    folder, _, loras = tuned
    for flags, message in ((["x"], "takes NAME=ADAPTER"), (["a=x", "a=y"], "twice"), (["../a=x"], "letters, digits")):
        assert message in run_tsllm("build", folder / "base", *(f"--lora={flag}" for flag in flags)).stderr
    with pytest.raises(SettingsError, match="both named two"):
        Build(Recipe(str(folder / "base"), "two", store=tmp_path, settings=Settings.parse({"lora_modules": loras})))
