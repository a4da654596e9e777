"""A draft model changes how many steps a reply takes, and none of its tokens."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.families import save_family
from support.models import random_ids, save_tiny
from support.speculation import Clock
from tsllm import LLM, SamplingParams
from tsllm.archive.builder import Build, Recipe
from tsllm.archive.reader import Archive
from tsllm.errors import ModelError, SettingsError
from tsllm.settings import Settings
from tsllm.utils.files import read_json

GREEDY = SamplingParams(max_tokens=60, temperature=0, ignore_eos=True)
SAMPLED = SamplingParams(max_tokens=60, temperature=0.5, top_k=20, seed=7, ignore_eos=True, logprobs=1)
PENALISED = replace(SAMPLED, repetition_penalty=1.3, frequency_penalty=0.4, logit_bias={5: 3.0}, min_tokens=9)


def disturbed(source, folder, noise):
    shutil.copytree(source, folder)
    torch.manual_seed(1)
    tensors = load_file(folder / "model.safetensors")
    save_file({k: v + noise * torch.randn_like(v) for k, v in tensors.items()}, folder / "model.safetensors")
    return folder


def race(model, draft, prompts, params, **settings):
    """How many times faster the draft makes it, and the engine's figures."""
    plain = LLM(model, speculation="none", **settings)
    with plain, LLM(model, speculative_model=draft, **settings) as drafted:
        clocks = Clock(plain), Clock(drafted)
        for _ in range(2):  # the second from the prefix caches
            assert drafted.generate(prompts, params) == plain.generate(prompts, params)
        drafted.model.engine.drafter.scheduler.block_manager.audit([])
    return clocks[0].now / clocks[1].now, clocks[1].stats


@pytest.mark.parametrize("params", [GREEDY, SAMPLED, PENALISED], ids=["greedy", "sampled", "penalised"])
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text", "lfm2", "granitemoehybrid"])
def test_the_same_tokens_in_fewer_steps(family, params, tmp_path):
    save_family(tmp_path / "model", family)
    draft = disturbed(tmp_path / "model", tmp_path / "draft", 0.001)
    speed, stats = race(tmp_path / "model", draft, [random_ids(40, vocab=200), random_ids(3, vocab=200)], params)
    assert speed > 1.15 and stats.accepted_tokens > 0.4 * stats.draft_tokens


def test_a_cache_that_forces_preemption(tiny, tmp_path):
    draft = disturbed(tiny, tmp_path / "draft", 0.005)
    size = LLM(tiny, speculative_model=draft).model.plan.footprint.cache_bytes(130)
    with LLM(tiny, speculative_model=draft, kv_cache_memory_bytes=size, max_num_batched_tokens=16) as llm:
        stats, prompts = Clock(llm).stats, [random_ids(20, seed) for seed in range(3)]
        assert [o.token_ids for o in llm.generate(prompts, GREEDY)] == [
            o.token_ids for o in LLM(tiny).generate(prompts, GREEDY)
        ]
        assert llm.model.engine.scheduler.num_preemptions and stats.accepted_tokens


def test_drafts_that_fail_cost_under_three_percent(tiny, tmp_path):
    speed, stats = race(tiny, disturbed(tiny, tmp_path / "draft", 1), random_ids(30), replace(GREEDY, max_tokens=300))
    assert 0.97 < speed < 1 and stats.accepted_tokens < 10


def test_a_busy_engine_drafts_nothing(tiny):
    speed, stats = race(tiny, tiny, [random_ids(9, seed) for seed in range(16)], GREEDY)
    assert speed == 1 and not stats.draft_tokens


def test_a_draft_with_fewer_positions_stops_where_they_end(tiny, tmp_path):
    save_tiny(tmp_path, max_position_embeddings=48)
    assert 0 < race(tiny, tmp_path, random_ids(10), GREEDY)[1].accepted_tokens < 2 * 38


def test_a_dropped_stream_frees_the_drafts_blocks(tiny_text):
    with LLM(tiny_text, speculative_model=tiny_text) as llm:
        Clock(llm)
        pieces, scheduler = llm.stream("Hi", GREEDY), llm.model.engine.drafter.scheduler
        assert [next(pieces) for _ in range(9)] and scheduler.running
        pieces.close()
        scheduler.block_manager.audit([])


def test_the_draft_travels_in_the_archive(tiny_text, tmp_path):
    draft = disturbed(tiny_text, tmp_path / "draft", 0.001)
    settings = Settings.parse({"speculative_model": draft})
    path = Build(Recipe(str(tiny_text), "llm", store=tmp_path, settings=settings)).write()
    alone = Archive(Build(Recipe(str(tiny_text), "alone", store=tmp_path)).write())
    shutil.rmtree(draft)
    archive = Archive(path)
    assert archive.settings == {"speculation": "draft"}
    assert archive.manifest.footprint.weight_bytes > 1.2 * alone.manifest.footprint.weight_bytes
    with LLM(path) as llm, LLM(path, speculation="none") as plain:
        stats = Clock(llm).stats
        assert llm.generate("Hello", GREEDY) == plain.generate("Hello", GREEDY)
        assert stats.accepted_tokens and not plain.model.engine.drafter
    with pytest.raises(SettingsError, match="no draft model"):
        LLM(alone.path, speculation="draft")
    with pytest.raises(SettingsError, match="Build it again"):
        alone.served_as("llm", {"speculative_model": str(tiny_text)})


def test_another_vocabulary_is_refused_at_build(tiny_text, tmp_path):
    draft = shutil.copytree(tiny_text, tmp_path / "draft")
    tokenizer = read_json(draft / "tokenizer.json")
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (draft / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(ModelError, match=r"another vocabulary: its token \d+ is 'b', and the model's 'a'"):
        Build(Recipe(str(tiny_text), "llm", store=tmp_path, settings=Settings.parse({"speculative_model": draft})))


def test_a_draft_and_ngrams_exclude_each_other():
    with pytest.raises(SettingsError, match="one of the two"):
        Settings.parse({"speculative_model": "small", "speculation": "ngram"})
