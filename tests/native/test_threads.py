"""The limit on a model's active threads."""

import threading
from pathlib import Path

import pytest
import torch

from support.families import save_family
from support.models import random_ids
from support.vision_models import noise, save_vision_model
from tsllm import LLM, SamplingParams

SCORED = SamplingParams(max_tokens=6, seed=0, ignore_eos=True, logprobs=3, prompt_logprobs=0)
TASKS = Path("/proc/self/task")
PROMPTS = [random_ids(9 + 40 * index, seed=index) for index in range(3)]


def wake_ups(threads):
    """How often the kernel has taken each thread off its core."""
    lines = ((thread / "status").read_text().splitlines() for thread in threads)
    return [sum(int(line.split()[1]) for line in own if "ctxt_switches" in line) for own in lines]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text"])
def test_no_bit_depends_on_the_limit_even_if_it_changes_during_a_step(family, tmp_path):
    save_family(tmp_path, family)
    llm, done = LLM(tmp_path, num_threads=5, enable_prefix_caching=False), threading.Event()
    expected = llm.generate(PROMPTS, SCORED)
    for count in (1, 3, 0, 1 << 40):
        llm.model.set_threads(count)
        assert llm.generate(PROMPTS, SCORED) == expected

    def change():
        while not done.wait(0.0001):
            for count in (4, 1, 5, 2):
                llm.model.set_threads(count)

    (changer := threading.Thread(target=change)).start()
    try:
        assert llm.generate(PROMPTS, SCORED) == expected
    finally:
        done.set()
        changer.join()


def test_torch_follows_the_limit_in_transformers_modules(tmp_path):
    save_family(tmp_path, "llama")
    llm, seen = LLM(tmp_path, runner="sequential", num_threads=3), []
    llm.model.engine.runner._decoder.model.register_forward_pre_hook(lambda *_: seen.append(torch.get_num_threads()))
    for count in (2, 1, 9):
        llm.model.set_threads(count)
        llm.generate(PROMPTS[0], SamplingParams(max_tokens=1))
    assert seen == [2, 1, 3]


def test_a_vision_tower_follows_the_limit(tmp_path):
    save_vision_model(tmp_path, "idefics3")
    llm, seen = LLM(tmp_path, num_threads=3, runner="reference"), []  # whose tower is transformers' own
    for module in llm.model.image_encoder._tower._model.base_model.vision_model.children():
        module.register_forward_hook(lambda *_: seen.append(torch.get_num_threads()))
    before = torch.get_num_threads()
    try:
        for count, expected in ((2, 2), (9, 3)):
            llm.model.set_threads(count)
            seen.clear()
            content = [{"type": "image", "image": noise(40, 40, seed=count)}]
            llm.chat([{"role": "user", "content": content}], SamplingParams(max_tokens=1))
            assert set(seen) == {expected}
    finally:
        torch.set_num_threads(before)


def test_threads_beyond_the_limit_sleep_until_it_is_raised(tmp_path):
    save_family(tmp_path, "llama")
    before = set(TASKS.iterdir())
    llm = LLM(tmp_path, num_threads=4)
    helpers = {task for task in set(TASKS.iterdir()) - before if (task / "comm").read_text() == "tsllm-pool\n"}
    assert len(helpers) == 3

    def num_woken():
        start = wake_ups(helpers)
        llm.generate(PROMPTS, SCORED)
        return sum(now != then for now, then in zip(wake_ups(helpers), start, strict=True))

    for count in (2, 4, 1):
        llm.model.set_threads(count)
        assert count - 1 in (num_woken() for _ in range(50))  # at first, the others wake once to learn of the limit
