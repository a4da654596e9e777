"""Families on transformers' modules, against their own eager forward."""

import json
import logging
import re

import pytest
import torch
from transformers import AutoModelForCausalLM

from support.families import LONGROPE, NATIVE, PACKED, SEQUENTIAL, assert_serves_as, save_family
from support.models import ROOT, copy_tokenizer, random_ids
from tsllm import LLM, SamplingParams
from tsllm.archive.builder import Build, Recipe
from tsllm.settings import Settings

SMALL = {"max_num_batched_tokens": 32, "max_model_len": 128}


@pytest.mark.parametrize("family", [*PACKED, *SEQUENTIAL])
def test_family(family, tmp_path, caplog):
    model = save_family(tmp_path / "model", family)
    with LLM(tmp_path / "model", **SMALL) as llm:
        assert llm.model.runner_name == ("packed" if family in PACKED else "sequential")
        assert_serves_as(llm, model)

    copy_tokenizer(tmp_path / "model")
    recipe = Recipe(str(tmp_path / "model"), "m", store=tmp_path, settings=Settings.parse({"quantize": "int8"}, SMALL))
    with LLM(Build(recipe).write()) as llm:
        assert_serves_as(llm, model, tolerance=0.25 if family == "phimoe" else 0.08)
        if family in PACKED:
            assert [each for each in llm.model.engine.runner.decoder.packed_parameters if each.plain is not None] == []
    assert "Falling back" not in caplog.text


@pytest.mark.parametrize("family", ["gemma4 moe", "gemma4_text", "gpt_oss", "mixtral", "qwen3_5"])
def test_a_described_family_with_a_value_that_is_not_implemented_runs_here(family, tmp_path, caplog):
    caplog.set_level(logging.INFO, "tsllm")
    model = save_family(tmp_path, family)
    config = json.loads((tmp_path / "config.json").read_text())
    options = config.get("text_config", config)["rope_parameters"]
    options.get("full_attention", options)["novel_option"] = 2
    (tmp_path / "config.json").write_text(json.dumps(config))
    with LLM(tmp_path, **SMALL) as llm:
        assert llm.model.runner_name == ("sequential" if family == "qwen3_5" else "packed")
        assert_serves_as(llm, model)
    assert "Not the native runner: its RoPE parameters have 'novel_option'" in caplog.text


def test_the_docs_list_exactly_these_families():
    rows = re.findall(r"^\| (Native|Packed|Sequential) \| (`.*`) \|$", (ROOT / "docs/models.md").read_text(), re.M)
    listed = {runner: set(re.findall(r"`(\w+)`", names)) for runner, names in rows}
    tested = {"Native": NATIVE, "Packed": PACKED, "Sequential": SEQUENTIAL}
    assert listed == {runner: {name.split()[0] for name in names} for runner, names in tested.items()}


def test_gemma_4_moe_gives_the_same_cached_and_uncached_past_its_window(tmp_path):
    save_family(tmp_path, "gemma4 moe")
    prompt, params = random_ids(100), SamplingParams(max_tokens=4, temperature=0, logprobs=20, ignore_eos=True)
    with LLM(tmp_path, runner="packed") as llm:
        llm.generate(prompt[:90] + [7] * 5, params)
        (cached,) = llm.generate(prompt, params)
    (uncached,) = LLM(tmp_path, runner="packed", enable_prefix_caching=False).generate(prompt, params)
    assert (cached.num_cached_tokens, uncached.num_cached_tokens) == (80, 0)
    for ours, theirs in zip(cached.logprobs, uncached.logprobs, strict=True):
        assert ours.top == pytest.approx(theirs.top, abs=1e-5)


def test_longrope_never_lets_one_sequence_set_anothers_frequencies(tmp_path):
    model = save_family(
        tmp_path, "phi3", rope_parameters=LONGROPE, original_max_position_embeddings=40, partial_rotary_factor=1.0
    )
    for runner in ("native", "packed"):
        with LLM(tmp_path, runner=runner) as llm:
            assert llm.model.input_processor.max_model_len == 40
            assert_serves_as(llm, model, lengths=(34, 3))
    with LLM(tmp_path, **SMALL) as llm:
        assert llm.model.runner_name == "sequential"
        prompts = [random_ids(38), random_ids(60), random_ids(5)]  # crossing, past it and short of it
        outputs = llm.generate(prompts, SamplingParams(max_tokens=6, seed=0, logprobs=0, ignore_eos=True))
    for ids, output in zip(prompts, outputs, strict=True):
        for each in output.logprobs:
            with torch.no_grad():
                expected = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1)[each.token_id]
            assert each.logprob == pytest.approx(float(expected), abs=2e-4)
            ids.append(each.token_id)


@pytest.mark.parametrize("runner", ["packed", "sequential"])
def test_distilgpt2_with_its_real_weights(runner):
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", attn_implementation="eager")
    with LLM("distilbert/distilgpt2", runner=runner) as llm:
        (output,) = llm.generate("The capital of France is", SamplingParams(max_tokens=12, temperature=0))
    expected = model.generate(torch.tensor([output.prompt_token_ids]), max_new_tokens=12, do_sample=False)
    assert output.prompt_token_ids + output.token_ids == expected[0].tolist()
