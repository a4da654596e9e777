"""The runner is chosen by rule and confirmed at load."""

import logging
import re
import shutil
import subprocess
import sys

import pytest
import torch

from support.families import assert_serves_as, save_family
from support.models import edit_json, random_ids, save_tiny, smol_folder
from support.replies import events
from support.torchserve import torchserve, wait_for
from tsllm import LLM, SamplingParams
from tsllm.archive.builder import Build, Recipe
from tsllm.checkpoints.folder import Checkpoint
from tsllm.errors import ModelError, SettingsError
from tsllm.runners.hf import choice
from tsllm.runners.hf.modeling.architecture import Architecture
from tsllm.runners.hf.packed.native_attention import NativeAttention
from tsllm.settings import Settings

GREEDY = SamplingParams(max_tokens=20, temperature=0, ignore_eos=True)
UNKNOWN = {"rope_parameters": {"rope_type": "default", "novel_option": 2}}  # sends a model to transformers' modules


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("family", ["lfm2", "llama4_text"])
def test_the_check_at_load_catches_what_the_rules_would_miss(family, quantization, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "tsllm")
    monkeypatch.setattr(choice, "why_not_packed", lambda *_: None)
    save_family(tmp_path, family, **UNKNOWN)
    assert LLM(tmp_path, quantization=quantization).model.runner_name == "sequential"
    assert ("logits differ" if family == "lfm2" else "neither causal nor a sliding window") in caplog.text
    assert "Sequential runner ready" in caplog.text


def test_a_faulty_kernel_gives_way_to_plain_torch(tmp_path, monkeypatch, caplog):
    model, right = save_family(tmp_path, "gemma2"), NativeAttention.__call__
    monkeypatch.setattr(NativeAttention, "__call__", lambda *arguments: right(*arguments).flip(1))
    assert_serves_as(LLM(tmp_path, runner="packed"), model)
    assert "Falling back from native attention" in caplog.text


def test_a_model_that_looks_ahead_is_refused(tmp_path):
    save_family(tmp_path, "bert")
    with pytest.raises(ModelError, match="may not be a causal model"):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("family", "runner", "message"), [("gpt2", "native", "not among the described"), ("lfm2", "packed", "conv layers")]
)
def test_a_forced_runner_that_cannot_be_right_is_refused(family, runner, message, tmp_path):
    save_family(tmp_path, family)
    with pytest.raises(SettingsError, match=message):
        LLM(tmp_path, runner=runner)


@pytest.mark.parametrize("runner", ["packed", "sequential"])
def test_preemption_and_speculation_change_nothing(runner, tiny):
    prompts = [random_ids(10, seed) * 3 for seed in range(4)]
    expected = [output.token_ids for output in LLM(tiny).generate(prompts, GREEDY)]
    block = LLM(tiny, runner=runner).model.plan.footprint.block_bytes
    with LLM(tiny, runner=runner, kv_cache_memory_bytes=6 * block, speculation="ngram") as llm:
        assert [output.token_ids for output in llm.generate(prompts, GREEDY)] == expected
        assert llm.model.engine.scheduler.num_preemptions > 0


def test_a_cancelled_request_leaves_no_state(tmp_path):
    save_family(tmp_path, "lfm2")
    with LLM(tmp_path, runner="sequential") as llm:
        engine = llm.model.engine
        gone, kept = (llm.model.input_processor.prepare(random_ids(9, seed), GREEDY) for seed in (0, 1))
        engine.add(gone), engine.add(kept), engine.step(), engine.abort(gone), engine.step()
        assert list(engine.runner._states) == [kept]


@pytest.mark.parametrize("feeding", list(choice.Feeding))
def test_each_way_of_feeding_a_cache(feeding, tmp_path, monkeypatch):
    model = save_family(tmp_path, "lfm2")
    monkeypatch.setattr(choice, "Feeding", [feeding])
    assert_serves_as(LLM(tmp_path, runner="sequential", max_num_batched_tokens=16), model)


def test_a_weight_that_the_model_changes_stays_changed(tiny):
    decoder = LLM(tiny, runner="packed").model.engine.runner.decoder
    with decoder.running():
        head, x = decoder.model.lm_head, torch.ones(1, 72)
        before = head(x)
        head.weight.div_(2)
        assert torch.allclose(head(x), before / 2, atol=1e-5)


def test_without_the_native_library_the_packed_runner_takes_over(tiny_text, tmp_path):
    archives = [
        Build(Recipe(str(tiny_text), str(form), store=tmp_path, settings=Settings(quantization=form))).write()
        for form in (None, "int8", "int4")
    ]
    script = (
        "import sys, tsllm.native.abi as abi; abi.library_path = lambda: abi.Path(sys.argv[1]); import tsllm\n"
        "for archive in sys.argv[1:]:\n"
        "    llm = tsllm.LLM(archive); params = tsllm.SamplingParams(max_tokens=0, prompt_logprobs=0)\n"
        "    scored = llm.generate('Hello you all', params)[0].prompt_logprobs\n"
        "    print(llm.model.runner_name, *(each.logprob for each in scored))"
    )
    result = subprocess.run([sys.executable, "-c", script, *archives], capture_output=True, text=True, check=True)
    for archive, line in zip(archives, result.stdout.splitlines(), strict=True):
        (native,) = LLM(archive).generate("Hello you all", SamplingParams(max_tokens=0, prompt_logprobs=0))
        name, *logprobs = line.split()
        assert name == "packed"
        assert list(map(float, logprobs)) == pytest.approx([each.logprob for each in native.prompt_logprobs], abs=0.1)
    assert result.stderr.count("does not load") >= len(archives)


def test_a_tower_is_never_made(tmp_path):
    save_family(tmp_path, "gemma3")
    dropped = Architecture(Checkpoint(tmp_path), trust_remote_code=False).dropped
    assert dropped == ["model.vision_tower", "model.multi_modal_projector"]


def test_a_stored_head_that_differs_is_not_tied(tmp_path):
    model = save_tiny(tmp_path, tie_word_embeddings=False)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert_serves_as(LLM(tmp_path, runner="packed"), model)


@pytest.mark.parametrize("runner", ["native", "sequential"])
def test_a_hybrid_streams_through_torchserve_beside_a_request_that_is_abandoned(runner, tmp_path):
    save_family(tmp_path / "model", "lfm2", vocab_size=49152, max_position_embeddings=32768)
    shutil.copy(smol_folder() / "tokenizer.json", tmp_path / "model")
    archive = Build(Recipe(str(tmp_path / "model"), "m", store=tmp_path, settings=Settings(runner=runner))).write()
    (expected,) = LLM(archive).generate("Hello", GREEDY)
    body = {"prompt": "Hello", "max_tokens": 20, "temperature": 0, "ignore_eos": True, "stream": True}
    with torchserve(tmp_path) as server:
        assert server.register("m.mar").status_code == 200, server.log
        with server.http.stream("POST", f"{server.base_url('m')}/completions", json=body | {"max_tokens": 30_000}):
            reply = events(server.predict("m", json=body).content)
        assert "".join(event["choices"][0]["text"] for event in reply) == expected.text
        wait_for(
            lambda: re.search(
                r"tsllm_num_requests_running\{.*\} 0.0", server.http.get(f"{server.metrics}/metrics").text
            )
        )
