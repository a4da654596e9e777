import gc
import os
import shutil
from dataclasses import replace

import pytest
import torch

from support.models import edit_json, random_ids, reference_logits, save_tiny
from tsllm import LLM, SamplingParams
from tsllm.errors import RequestError, TsllmError

SHARED = random_ids(70, seed=99)
PROMPTS = [
    *(random_ids(n, seed=n) for n in (1, 15, 16, 17, 290)),
    *(SHARED + random_ids(n, seed=n) for n in (1, 9, 30)),
]
PARAMS = [
    SamplingParams(
        max_tokens=90, ignore_eos=True, logprobs=2, seed=i, temperature=i % 2, top_p=0.9, frequency_penalty=0.1
    )
    for i in range(len(PROMPTS))
]
GREEDY = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)
TINY_BLOCK_BYTES = 5 * 2 * 16 * 16 * 4


def results(outputs):
    return [(output.token_ids, output.logprobs) for output in outputs]


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_num_batched_tokens": 7},
        {"kv_cache_memory_bytes": 24 * TINY_BLOCK_BYTES},
        {"num_threads": 5},
        {"speculation": "ngram", "max_num_seqs": 2},
    ],
    ids=["batched", "chunked", "preempted", "more threads", "speculating"],
)
def test_a_run_equals_a_lone_run_to_the_last_bit(tiny, quantization, settings):
    common = {"quantization": quantization, "kv_cache_dtype": "float32"}
    with LLM(tiny, enable_prefix_caching=False, num_threads=1, **common) as llm:
        lone = results(llm.generate([prompt], params)[0] for prompt, params in zip(PROMPTS, PARAMS, strict=True))
    with LLM(tiny, **common, **settings) as llm:
        assert results(llm.generate(PROMPTS, PARAMS)) == lone
        again = llm.generate(PROMPTS, PARAMS)
        assert results(again) == lone
        assert again[-1].num_cached_tokens >= 64
        scheduler = llm.model.engine.scheduler
        assert bool(scheduler.num_preemptions) == ("kv_cache_memory_bytes" in settings)
        scheduler.block_manager.audit([])


def test_speculation_saves_steps_and_changes_nothing(smol, monkeypatch):
    prompt = "one two three four five six seven eight nine ten. " * 3 + "one"
    with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", speculation="ngram") as llm:
        runner, steps = llm.model.engine.runner, []
        monkeypatch.setattr(runner, "run", lambda spans, run=runner.run: steps.append(1) or run(spans))
        for params in (
            replace(GREEDY, max_tokens=30),
            SamplingParams(max_tokens=30, seed=3, temperature=0.6, stop="nine"),
        ):
            assert llm.generate(prompt, params)[0].text == smol.generate(prompt, params)[0].text
    assert len(steps) < 15


def test_log_probabilities_are_the_models_even_past_the_cache_and_the_logit_limit(tmp_path):
    model, ids = save_tiny(tmp_path), random_ids(150)
    with LLM(tmp_path) as llm:
        llm.generate([ids], GREEDY)
        (output,) = llm.generate([ids], replace(GREEDY, prompt_logprobs=3, logprobs=0, logit_bias={7: 100}))
    assert output.token_ids == [7] * 12
    tokens = ids + output.token_ids
    expected = torch.tensor(reference_logits(model, tokens)).log_softmax(-1)
    got = [scored.logprob for scored in output.prompt_logprobs + output.logprobs]
    assert got == pytest.approx([expected[i, token].item() for i, token in enumerate(tokens[1:])], abs=1e-3)
    assert list(output.prompt_logprobs[99].top) == expected[99].topk(3).indices.tolist()


def test_what_ends_a_request(tiny, tmp_path):
    free = LLM(tiny).generate([[5, 6]], GREEDY)[0].token_ids
    last = next(i for i in range(2, 12) if free[i] not in free[:i])
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_json(folder / "generation_config.json", eos_token_id=[1, free[last]], do_sample=False)
    with LLM(folder, max_model_len=20) as llm:

        def run(**options):
            (output,) = llm.generate([[5, 6]], SamplingParams(**options))
            return output.token_ids, output.finish_reason

        assert run() == (free[: last + 1], "stop")
        assert run(ignore_eos=True, max_tokens=12) == (free, "length")
        assert run(ignore_eos=True, stop_token_ids=[free[0]]) == (free[:1], "stop")
        assert len(run(ignore_eos=True)[0]) == 18
        assert free[last] not in run(min_tokens=last + 2)[0][: last + 2]
        assert run(max_tokens=0) == ([], "length")


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "empty"),
        ([211], {}, "211; token ids are 0 to 210"),
        ([1, -1], {}, "-1"),
        ([1, 2.5], {}, "2.5"),
        ([1] * 1000, {"max_tokens": 100}, "1024 tokens, and the request needs 1100"),
        ([1] * 1024, {}, "needs 1025"),
        ([1], {"logit_bias": {999: 1}}, "logit_bias has 999"),
        ([1], {"temperature": float("nan")}, "temperature"),
        ([1], {"min_tokens": 3, "max_tokens": 2}, "min_tokens"),
        ([1], {"stop": ["x"] * 33}, "up to 32"),
        ("text", {}, "no tokenizer"),
    ],
)
def test_a_bad_request_is_refused_by_its_cause(tiny, prompt, options, message):
    with pytest.raises(RequestError, match=message):
        LLM(tiny).generate([prompt], SamplingParams(**options))


def test_a_small_cache_lowers_the_context_so_that_every_accepted_request_can_be_scheduled(tiny):
    with LLM(tiny, kv_cache_memory_bytes=2 * TINY_BLOCK_BYTES) as llm:
        assert [len(o.token_ids) for o in llm.generate([[4] * 20] * 3, GREEDY)] == [12] * 3
        with pytest.raises(RequestError, match="is 32 tokens"):
            llm.generate([[4] * 21], GREEDY)


def test_an_interrupted_step_leaves_nothing_wrong_in_the_cache(tiny, monkeypatch):
    def interrupt(spans):
        raise KeyboardInterrupt

    with LLM(tiny) as llm:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(llm.model.engine.runner, "run", interrupt)
            llm.generate([SHARED], GREEDY)
        assert llm.generate([SHARED], GREEDY) == LLM(tiny).generate([SHARED], GREEDY)


def test_closing_ends_the_threads(tiny):
    gc.collect()
    with LLM(tiny, num_threads=9) as llm:
        during = len(os.listdir("/proc/self/task"))  # noqa: PTH208
    assert len(os.listdir("/proc/self/task")) <= during - 8  # noqa: PTH208
    with pytest.raises(TsllmError, match="closed"):
        llm.generate([[1]])


def test_chat(smol):
    (output,) = smol.chat(
        [{"role": "user", "content": "What is the capital of France?"}], SamplingParams(temperature=0)
    )
    assert "Paris" in output.text
    assert output.finish_reason == "stop"


def test_a_stream_joins_to_the_whole_and_ends_when_it_is_dropped(tiny_text):
    llm, params = LLM(tiny_text), SamplingParams(max_tokens=9, temperature=0)
    messages = [{"role": "user", "content": "Hi"}]
    assert "".join(llm.stream(messages, params)) == llm.chat(messages, params)[0].text
    pieces = llm.stream("Hi", SamplingParams(max_tokens=500, ignore_eos=True))
    assert next(pieces) and llm.generate("Hi", params) and llm.model.engine.busy
    pieces.close()
    assert not llm.model.engine.busy
