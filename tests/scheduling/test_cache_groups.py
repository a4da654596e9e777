"""Windows and recurrent states, on a runner whose caches hold the tokens that they were computed from."""

from array import array

from hypothesis import given, settings
from hypothesis import strategies as st

from tsllm.scheduling.block_manager import BlockManager
from tsllm.scheduling.cache_specs import FULL, STATE, WINDOW, CacheSpec, RecurrentSpec, SlidingWindowSpec
from tsllm.scheduling.scheduler import Scheduler
from tsllm.scheduling.sequence import Sequence

BLOCK = 4


class Harness:
    def __init__(self, blocks=1000, window=0, spare=1000, states=0, tokens=64, sequences=8, idle=None):
        most = -(-(window + tokens) // BLOCK) + 1
        specs = [CacheSpec(FULL, 1)]
        specs += [SlidingWindowSpec(WINDOW, 1, window, most)] * bool(window) + [RecurrentSpec(STATE, 1)] * bool(states)
        sizes = {FULL: blocks, WINDOW: most + spare, STATE: states}
        self.pool = BlockManager(specs, sizes, BLOCK, max_idle=None if idle is None else dict.fromkeys(sizes, idle))
        self.scheduler = Scheduler(self.pool, max_sequences=sequences, max_tokens=tokens, max_logits=8)
        self.window, self.computed, self.saves = window, 0, 0
        self._full, self._windowed, self._states = {}, {}, {-1: ()}

    def step(self):
        spans = self.scheduler.schedule()
        texts = [(*span.sequence.tokens[: span.position], *span.tokens) for span in spans]
        for span, text in zip(spans, texts, strict=True):
            for cache, table, _ in self._caches(span):
                cache.update(
                    {(table[at // BLOCK], at % BLOCK): text[: at + 1] for at in range(span.position, len(text))}
                )
        for span, text in zip(spans, texts, strict=True):
            for cache, table, first in self._caches(span):
                assert all(cache[table[at // BLOCK], at % BLOCK] == text[: at + 1] for at in range(first, len(text)))
                assert min(table[first // BLOCK :]) >= 0
            self.computed += len(span.tokens)
        if self.pool.states:
            self._run_states(spans, texts)
        return spans

    def _caches(self, span):
        yield self._full, span.sequence.blocks, 0
        if self.window:
            assert (
                sum(block >= 0 for block in span.sequence.block_tables[WINDOW]) <= self.pool.groups[WINDOW].max_blocks
            )
            yield self._windowed, span.sequence.block_tables[WINDOW], max(0, span.position + 1 - self.window)

    def _run_states(self, spans, texts):
        """Spans run side by side, so none may write a slot that another reads or writes."""
        written = [store.slot for span in spans for store in span.stores]
        assert len(written) == len(set(written))
        for span, text in zip(spans, texts, strict=True):
            assert span.state not in written or span.state == span.stores[-1].slot
            assert self._states[span.state] == text[: span.position]
            assert span.position + span.stores[-1].num_tokens <= len(span.sequence.tokens)  # no draft enters a state
            self._states |= {slot: text[: span.position + count] for count, slot in span.stores}
            self.saves += len(span.stores) - 1

    def serve(self, *prompts, new=1):
        sequences = [Sequence(prompt) for prompt in prompts]
        ends = {sequence: len(sequence.tokens) + new for sequence in sequences}
        for sequence in sequences:
            self.scheduler.add(sequence)
        while spans := self.step():
            for sequence in (span.sequence for span in spans if span.num_logits):
                sequence.append(7)
                if len(sequence.tokens) == ends[sequence]:
                    self.scheduler.remove(sequence)
        return sequences


requests = st.fixed_dictionaries(
    {
        "prompt": st.builds(
            lambda n, tail: [0] * n + tail, st.integers(1, 50), st.lists(st.integers(0, 1), max_size=12)
        ),
        "new": st.integers(1, 50),
        "arrives": st.integers(0, 30),
        "aborts": st.none() | st.integers(1, 20),
        "request": st.integers(0, 2),
    }
)
limits = st.fixed_dictionaries(
    {
        "blocks": st.integers(29, 80),
        "window": st.sampled_from([0, 1, 3, 4, 5, 17]),
        "spare": st.integers(0, 20),
        "states": st.integers(0, 6),
        "tokens": st.integers(1, 40),
        "sequences": st.integers(1, 5),
        "idle": st.none() | st.integers(0, 10),
    }
)


@settings(max_examples=250)
@given(st.lists(requests, min_size=1, max_size=7), limits, st.randoms(use_true_random=True))
def test_every_span_finds_what_it_needs_and_every_block_comes_back(wanted, limits, random):
    random.seed(len(wanted))
    harness, live = Harness(**limits), {}
    scheduler = harness.scheduler
    for now in range(3000):
        for request in wanted:
            if request["arrives"] == now:
                scheduler.add(sequence := Sequence(request["prompt"]))
                live[sequence], sequence.request = request, request["request"]
        for sequence in [s for s, request in live.items() if request["aborts"] == now - request["arrives"]]:
            scheduler.remove(sequence)
            del live[sequence]
        spans = harness.step()
        assert bool(spans) == bool(live)
        for sequence, position, tokens, *_ in spans:
            known = len(sequence.tokens)
            if position + len(tokens) >= known:
                for token in (*tokens[known - position :][: random.randint(0, 3)], random.choice([0, 0, 0, 1])):
                    sequence.append(token)
                left = len(live[sequence]["prompt"]) + live[sequence]["new"] - len(sequence.tokens)
                sequence.draft = array("i", [0] * min(max(0, left - 1), random.randint(0, 3)))
                if left <= 0:
                    scheduler.remove(sequence)
                    del live[sequence]
        harness.pool.audit(live)
        if now > 30 and not live:
            break
    assert not live
    harness.pool.clear_cache()
    harness.pool.audit([])
    assert harness.pool.usage == 0


def test_a_long_sequence_touches_only_its_window_and_the_idle_blocks():
    harness = Harness(window=16, tokens=8, idle=3)
    harness.serve(range(400), new=20)
    assert harness.pool.groups[WINDOW].num_touched <= (16 + 8) // BLOCK + 1 + 3 + 1


def test_a_prefix_is_a_hit_only_where_its_window_is_still_cached():
    harness = Harness(window=16, tokens=8, idle=100, spare=6)
    harness.serve(range(200))
    late, early = harness.serve([*range(192), 0])[0], harness.serve([*range(100), 0])[0]
    assert (late.num_cached_tokens, early.num_cached_tokens) == (192, 0)


def test_requests_that_arrive_together_compute_their_prefix_once_on_a_hybrid():
    harness = Harness(states=20)
    harness.serve(*([*range(200), own, own] for own in range(6)))
    assert harness.computed == 200 + 6 * 2


def test_a_state_is_saved_where_prompts_have_been_seen_to_part():
    harness = Harness(states=20)
    hits = [harness.serve([*range(200), *[own] * 60])[0].num_cached_tokens for own in range(4)]
    assert hits == [0, 0, 200, 200]


def test_the_next_turn_resumes_near_the_end_of_the_reply_or_of_the_prompt():
    harness = Harness(states=20)
    (first,) = harness.serve(range(100), new=200)
    assert harness.saves <= 1 + 200 // 32
    assert harness.pool.states.num_touched <= 4
    (verbatim,) = harness.serve([*first.tokens, 1, 2])
    (rewritten,) = harness.serve([*range(97), 1, 2, 3])  # a template that drops the thinking, say
    assert 300 - 32 - BLOCK <= verbatim.num_cached_tokens <= 300
    assert rewritten.num_cached_tokens == 92
