"""How long a small request waits beside a big one, counted in tokens that the engine computes."""

import pytest

from support.counting import lines_run
from tsllm.scheduling.block_manager import BlockManager
from tsllm.scheduling.cache_specs import FULL, CacheSpec
from tsllm.scheduling.scheduler import Scheduler
from tsllm.scheduling.sequence import Sequence


class Clock:
    """A scheduler with the limits of two cores, and the time at which each request ended."""

    def __init__(self):
        limits = {"max_sequences": 64, "max_tokens": 576, "max_logits": 64, "max_tokens_beside_streams": 144}
        self.scheduler = Scheduler(BlockManager([CacheSpec(FULL, 1)], {FULL: 10_000}, 16), **limits)
        self.now, self.ended, self._lengths = 0, {}, {}

    def add(self, request, count, prompt, new, priority=0):
        for _ in range(count):
            sequence = Sequence([len(self._lengths)] * prompt)
            sequence.request, sequence.priority = request, priority
            self._lengths[sequence] = prompt + new
            self.scheduler.add(sequence)

    def step(self):
        spans = self.scheduler.schedule()
        self.now += sum(len(span.tokens) for span in spans)
        for sequence in (span.sequence for span in spans if span.num_logits):
            sequence.append(0)
            if len(sequence.tokens) == self._lengths[sequence]:
                self.scheduler.remove(sequence)
                self.ended[sequence.request] = self.now
        return bool(spans)


@pytest.mark.parametrize("big", [(1, 8000, 1), (128, 60, 64), (64, 4, 200)], ids=["prompt", "prompts", "choices"])
@pytest.mark.parametrize("steps", [1, 8])
def test_a_small_request_waits_under_a_tenth_of_a_big_ones_time(big, steps):
    clock = Clock()
    clock.add("big", *big)
    for _ in range(steps):
        clock.step()
    arrived = clock.now
    clock.add("small", 1, 4, 4)
    while clock.step():
        pass
    assert clock.ended["small"] - arrived < clock.ended["big"] / 10


def test_a_stream_of_small_requests_does_not_starve_a_long_prompt():
    clock = Clock()
    clock.add("big", 1, 8000, 1)
    while "big" not in clock.ended:
        clock.add(object(), 1, 100, 1)
        clock.step()
    assert clock.now <= 2 * 8000


@pytest.mark.parametrize(("priority", "first"), [(0, "old"), (-1, "new")])
def test_only_a_better_priority_overtakes_a_prompt_of_like_length(priority, first):
    clock = Clock()
    clock.add("old", 1, 4000, 1)
    clock.step()
    clock.add("new", 1, 2000, 1, priority)
    while clock.step():
        pass
    assert next(iter(clock.ended)) == first


@pytest.mark.parametrize("prompt", [4, 100, 2000], ids=["fills the slots", "fills the step", "takes several steps"])
def test_no_work_grows_with_the_number_of_sequences_that_wait(prompt):
    def work(count):
        clock = Clock()
        for request in range(32):
            clock.add(request, count, prompt, 1)
        late = Sequence([1])
        late.priority = -1
        calls = clock.step, clock.step, lambda: clock.scheduler.add(late), lambda: clock.scheduler.remove(late)
        return [lines_run(call) for call in calls]

    assert work(8) == work(128)


def test_a_newcomer_waits_for_one_turn_of_each_request():
    """Each text takes one step, so between steps no request holds a slot."""
    clock = Clock()
    for request in range(32):
        clock.add(request, 64, 96, 1)
    clock.step()
    arrived = clock.now
    clock.add("small", 1, 4, 1)
    while "small" not in clock.ended:
        clock.step()
    assert clock.now - arrived <= 32 * 96 + 576
