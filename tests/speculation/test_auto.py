"""By default, n-grams are drafted where that pays, and nothing is where the tokens could differ."""

import logging
import random
from array import array
from dataclasses import replace

import pytest

from support.families import save_family
from support.models import random_ids
from support.speculation import Clock
from tsllm import LLM, SamplingParams
from tsllm.settings import Settings
from tsllm.speculation import ngram
from tsllm.speculation.draft_policy import DraftPolicy

LOOP = SamplingParams(max_tokens=120, temperature=0, ignore_eos=True, logprobs=0, allowed_token_ids=[7])
# Short matches abound among four tokens, and one in four goes on.
NOISE = SamplingParams(max_tokens=240, temperature=100, seed=3, ignore_eos=True, allowed_token_ids=[5, 6, 7, 8])


def race(model, prompts, params, row_cost):
    with LLM(model, speculation="none") as plain, LLM(model) as auto:
        clocks = Clock(plain, row_cost), Clock(auto, row_cost)
        assert auto.generate(prompts, params) == plain.generate(prompts, params)
    assert not clocks[0].stats.draft_tokens
    return clocks[0].now / clocks[1].now, clocks[1].stats


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_text_that_repeats_itself_is_drafted(family, tmp_path):
    save_family(tmp_path, family)
    speed, stats = race(tmp_path, random_ids(9, vocab=200), LOOP, row_cost=0.05)
    assert speed > 3 and stats.accepted_tokens > 90


@pytest.mark.parametrize("row_cost", [0.05, 0.3, 0.6, 1])
@pytest.mark.parametrize("streams", [1, 4])
def test_matches_by_chance_lose_under_two_percent(streams, row_cost, tiny):
    prompts = [random_ids(3, seed) for seed in range(streams)]
    assert race(tiny, prompts, replace(NOISE, max_tokens=400), row_cost)[0] > 0.98


def test_a_busy_engine_drafts_nothing(tiny):
    speed, stats = race(tiny, [random_ids(3, seed) for seed in range(16)], replace(LOOP, max_tokens=20), 0.05)
    assert speed == 1 and not stats.draft_tokens


def test_a_lookup_that_costs_much_of_a_step_is_seldom_made(tiny, monkeypatch):
    with LLM(tiny) as llm:
        clock, find = Clock(llm), ngram.find

        def slow_find(tokens, limit):
            clock.now += 0.5
            return find(tokens, limit)

        monkeypatch.setattr(ngram, "find", slow_find)
        llm.generate([5], SamplingParams(max_tokens=900, temperature=100, seed=1, ignore_eos=True))
    assert 900 < clock.now < 900 * 1.02


def test_drafts_come_back_after_another_process_has_held_up_a_step():
    policy = DraftPolicy()
    policy.record_step(1, 0, 0, 0)
    policy.record_step(1000, 0, 2, 0)
    assert not policy.is_worth_checking(0.4) and policy.balance > 0
    for _ in range(300):
        policy.record_step(1, 0, 0, 0)
    assert policy.is_worth_checking(0.4)


@pytest.mark.parametrize("runner", ["reference", "packed", "sequential"])
def test_it_is_silently_off_where_a_row_depends_on_its_batch(runner, tiny, caplog):
    with caplog.at_level(logging.INFO), LLM(tiny, runner=runner, allow_fallbacks=False) as llm:
        stats = Clock(llm).stats
        assert len(llm.generate([7] * 9, replace(LOOP, max_tokens=9))[0].token_ids) == 9
    assert not stats.draft_tokens and "speculation" not in caplog.text


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, "auto"),
        ({"speculation": None}, "auto"),
        ({"speculation": "None"}, "none"),
        ({"speculative_model": "small"}, "draft"),
        ({"speculative_model": "small", "speculation": "auto"}, "draft"),
        ({"speculative_model": "small", "speculation": "none"}, "none"),
    ],
)
def test_the_setting_is_stored_as_it_is_meant(given, expected):
    settings = Settings.parse(given)
    assert settings.speculation == expected and Settings.parse(settings.changed()) == settings


def test_the_lookup_finds_the_longest_match_and_of_those_the_latest():
    generator = random.Random(0)
    for _ in range(200):
        tokens = [generator.randrange(3) for _ in range(generator.randrange(1, 150))]
        size = len(tokens)
        found = [(n, end) for n in range(3, 13) for end in range(n, size) if tokens[end - n : end] == tokens[-n:]]
        length, end = max(found, default=(0, size))
        assert ngram.find(array("i", tokens), 1) == (length, array("i", tokens[end : end + 1]))
