"""The engine that plans a step ahead, on a slow device with a queue of its own, against the plain engine."""

import random
import time
from array import array
from concurrent.futures import ThreadPoolExecutor
from copy import copy, deepcopy

import pytest
import torch

from support.families import save_family
from support.models import random_ids
from tsllm import LLM, SamplingParams
from tsllm.engine.engine import Engine
from tsllm.engine.overlapped import OverlappedEngine
from tsllm.engine.stats import Stats
from tsllm.errors import RequestError
from tsllm.runners.base import RunnerOutput
from tsllm.sampling.base import PendingTokens
from tsllm.sampling.bias import mask_of
from tsllm.sampling.torch_sampler import TorchSampler


class SlowDevice:
    """A runner and a sampler that work on another thread, in order, and long after they were asked."""

    def __init__(self, runner):
        self.vocab_size, self._runner, self._queue = runner.vocab_size, runner, ThreadPoolExecutor(1)
        self.events = []

    def start(self, first, *others):
        return self._sample(first, *others) if len(others) == 2 else self._step(first, *others)

    def _step(self, spans, sampled):
        spans = [span._replace(sequence=copy(span.sequence)) for span in spans]
        for sequence in (span.sequence for span in spans):
            sequence.block_tables = deepcopy(sequence.block_tables)

        def work():
            time.sleep(0.002)
            tokens = [[max(0, sampled.result()[0][-1 - t]) if t < 0 else t for t in span.tokens] for span in spans]
            return self._runner.run(
                [span._replace(tokens=array("i", own)) for span, own in zip(spans, tokens, strict=True)]
            ).logits

        self.events.append("start")
        return RunnerOutput(self._queue.submit(work))

    def _sample(self, logits, rows, scores):
        assert all(min(row.history) >= 0 for row in rows)
        rows = [row._replace(history=row.history[:]) for row in rows]
        chosen = self._queue.submit(lambda: TorchSampler().choose(torch.from_numpy(logits.result()), rows, scores))
        return PendingTokens(chosen, lambda: self.events.append("wait") or chosen.result())


class AtOnce(TorchSampler):
    def choose(self, logits, rows, scores):
        return super().choose(torch.from_numpy(logits), rows, scores)


class Rising:
    """A grammar for which a stale history would show: each token is a little above the last, until one is high."""

    def __init__(self, fails_above=999):
        self._last, self._fails_above, self.masker = 10, fails_above, self

    def masks(self, constraints, vocab_size):
        if self._last > self._fails_above:
            return [RequestError("The grammar is too deep.")]
        return [mask_of(range(self._last + 1, self._last + 20), vocab_size)]

    def advance(self, token):
        self._last = token
        return token > 150


def engines(folder, **settings):
    plain, ahead = (LLM(folder, runner="reference", max_model_len=96, **settings).model for _ in range(2))
    device = SlowDevice(ahead.engine.runner)
    made = Engine(plain.engine.runner, plain.engine.scheduler, AtOnce())
    return plain.input_processor, made, OverlappedEngine(device, ahead.engine.scheduler, device)


def requests(inputs, seed):
    chance, made = random.Random(seed), []
    for number in range(12):
        options = chance.choice(
            [
                {"stop_token_ids": list(range(3, 200, 9))},
                {"frequency_penalty": 2, "repetition_penalty": 1.5},
                {"logprobs": 1, "prompt_logprobs": 0},
                {"max_tokens": 0, "prompt_logprobs": 1},
                {"max_tokens": 1},
                {"max_tokens": None},
                {"min_tokens": 5, "stop_token_ids": list(range(3, 200, 2))},
            ]
        )
        prompt = random_ids(32) + random_ids(chance.choice([1, 15, 16, 39]), number)
        made.append(inputs.prepare(prompt, SamplingParams(**{"max_tokens": 25, "seed": number} | options)))
    for at, grammar in ((3, Rising()), (7, Rising(60))):
        made.insert(at, inputs.prepare(random_ids(9, at), SamplingParams(max_tokens=40, seed=at)))
        made[at].constraint = grammar
    return made


def run(engine, generations, aborts=()):
    """One arrives at every other step. `aborts` has the number of tokens after which some are cancelled."""
    engine.stats, waiting = Stats(), list(generations)
    for step in range(10_000):
        if waiting and step % 2 == 0:
            engine.add(waiting.pop(0))
        for generation in engine.step():
            if generation in aborts and generation.num_output_tokens == aborts[generation]:
                engine.abort(generation)
        engine.scheduler.block_manager.audit(engine.scheduler.running + list(engine.scheduler.waiting))
        if not (waiting or engine.busy):
            break
    assert engine.stats.finished.total() == len(generations)
    assert engine.stats.generation_tokens == sum(each.num_output_tokens for each in generations)
    return [(each.tokens, each.finish_reason, len(each.prompt_logprobs), len(each.take())) for each in generations]


@pytest.mark.parametrize(("family", "memory"), [("llama", "90kB"), ("gemma3_text", "1MB"), ("qwen3_5_text", "1MB")])
def test_it_gives_the_plain_engines_tokens(family, memory, tmp_path):
    save_family(tmp_path, family)
    inputs, plain, ahead = engines(tmp_path, max_num_batched_tokens=24, max_num_seqs=5, kv_cache_memory_bytes=memory)
    results = []
    for engine in (plain, ahead):
        generations = requests(inputs, 1)
        results.append(run(engine, generations, {generations[1]: 1, generations[4]: 3, generations[9]: 2}))
    assert results[0] == results[1]
    assert {reason for _, reason, _, _ in results[0]} == {"stop", "length", "abort", "error"}
    assert ahead.scheduler.num_preemptions or family != "llama"


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_reply_is_in_the_prefix_cache_for_the_next_turn(family, tmp_path):
    save_family(tmp_path, family)
    inputs, *both = engines(tmp_path)
    params, seconds = SamplingParams(max_tokens=40, seed=0, ignore_eos=True), []
    for engine in both:
        ((tokens, *_),) = run(engine, [inputs.prepare(random_ids(13), params)])
        run(engine, [second := inputs.prepare([*tokens, 5], params)])
        seconds.append((second.num_cached_tokens, second.tokens))
    assert seconds[0] == seconds[1]
    assert seconds[0][0] >= 32


def test_the_next_step_is_queued_before_the_host_waits(tiny):
    inputs, _, engine = engines(tiny)
    run(engine, [inputs.prepare([5, 6], SamplingParams(max_tokens=4, ignore_eos=True))])
    assert engine.runner.events == ["start", *["start", "wait"] * 3, "wait"]


def test_a_step_that_fails_leaves_no_stand_in_and_nobody_waiting(tiny, monkeypatch):
    inputs, _, engine = engines(tiny)
    generations = [inputs.prepare([5, 6], SamplingParams(max_tokens=count, ignore_eos=True)) for count in (1, 9)]
    for generation in generations:
        engine.add(generation)
    engine.step()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(engine.runner, "start", lambda *_: 1 / 0)
        engine.step()
    engine.abort_all(RequestError("It failed."))
    assert [(each.tokens.tolist(), each.finish_reason) for each in generations] == [([5, 6], "error")] * 2
    assert not engine.busy
    assert run(engine, [inputs.prepare([5], SamplingParams(max_tokens=2, ignore_eos=True))])[0][1] == "length"
