from array import array

from hypothesis import given, settings
from hypothesis import strategies as st

from tsllm.scheduling.block_manager import BlockManager
from tsllm.scheduling.cache_specs import FULL, CacheSpec
from tsllm.scheduling.scheduler import Scheduler
from tsllm.scheduling.sequence import Sequence
from tsllm.speculation import ngram

SPECS = [CacheSpec(FULL, 1)]
BLOCK = 4


def make(blocks=100, sequences=8, tokens=16, logits=8, max_idle=None, **pool):
    return Scheduler(
        BlockManager(SPECS, {FULL: blocks}, BLOCK, max_idle={FULL: max_idle}, **pool),
        max_sequences=sequences,
        max_tokens=tokens,
        max_logits=logits,
    )


def run_step(scheduler, cache):
    """A runner whose cache holds, in each slot, the tokens that its keys were computed from."""
    spans = scheduler.schedule()
    texts = [(*span.sequence.tokens[: span.position], *span.tokens) for span in spans]
    for span, text in zip(spans, texts, strict=True):
        for at in range(span.position, len(text)):
            cache[span.sequence.blocks[at // BLOCK], at % BLOCK] = text[: at + 1]
    for span, text in zip(spans, texts, strict=True):
        for at in range(len(text)):
            assert cache[span.sequence.blocks[at // BLOCK], at % BLOCK] == text[: at + 1]
    return spans


requests = st.fixed_dictionaries(
    {
        "prompt": st.builds(
            lambda n, tail: [0] * n + tail, st.integers(1, 12), st.lists(st.integers(0, 1), max_size=8)
        ),
        "new": st.integers(1, 12),
        "arrives": st.integers(0, 10),
        "aborts": st.none() | st.integers(11, 25),
        "scored": st.booleans(),
        "request": st.integers(0, 2),
        "priority": st.sampled_from([0, 0, 0, 1]),
    }
)


@settings(max_examples=400)
@given(
    st.lists(requests, min_size=1, max_size=10),
    st.fixed_dictionaries(
        {
            "blocks": st.integers(8, 20),
            "sequences": st.integers(1, 6),
            "tokens": st.integers(1, 24),
            "logits": st.integers(1, 8),
            "caching": st.booleans(),
            "max_idle": st.integers(0, 20),
        }
    ),
    st.randoms(use_true_random=False),
)
def test_every_request_ends_with_the_right_keys_and_every_block_comes_back(wanted, limits, random):
    scheduler, cache, live, owed = make(**limits), {}, {}, {}
    for now in range(2000):
        for request in wanted:
            if request["arrives"] == now:
                sequence = Sequence(request["prompt"], 0 if request["scored"] else None)
                sequence.request, sequence.priority = request["request"], request["priority"]
                live[sequence], owed[sequence] = request, sequence.logits_from
                scheduler.add(sequence)
        for sequence in [s for s, request in live.items() if request["aborts"] == now]:
            scheduler.remove(sequence)
            del live[sequence]

        spans = run_step(scheduler, cache)
        assert bool(spans) == bool(live)
        assert sum(len(span.tokens) for span in spans) <= limits["tokens"]
        assert sum(span.num_logits for span in spans) <= limits["logits"]
        assert len(scheduler.running) <= limits["sequences"]
        for sequence, position, tokens, num_logits, *_ in spans:
            end, known = position + len(tokens), len(sequence.tokens)
            if num_logits:  # each position gives its logits once, in order
                assert end - num_logits == owed[sequence]
                owed[sequence] = end
            if end >= known:
                accepted = tokens[known - position :][: random.randint(0, 3)]
                for token in (*accepted, random.randint(0, 1)):
                    sequence.append(token)
                owed[sequence] = len(sequence.tokens) - 1
                left = len(live[sequence]["prompt"]) + live[sequence]["new"] - len(sequence.tokens)
                sequence.draft = array("i", [1] * min(max(0, left - 1), random.randint(0, 3)))
                if left <= 0:
                    scheduler.remove(sequence)
                    del live[sequence]
        scheduler.block_manager.audit(live)
        if now > 10 and not live:
            break
    assert not live
    assert scheduler.block_manager.groups[FULL].num_free == limits["blocks"]


def test_requests_that_arrive_together_compute_their_prefix_once():
    scheduler, computed, cache = make(tokens=24), 0, {}
    for own in range(4):
        scheduler.add(Sequence([*range(40), own]))
    while spans := run_step(scheduler, cache):
        computed += sum(len(span.tokens) for span in spans)
        for span in spans:
            if span.num_logits:
                scheduler.remove(span.sequence)
    assert computed == 40 + 4


def test_a_hit_stops_short_of_the_last_token():
    scheduler, first, second = make(), Sequence(range(8)), Sequence(range(8))
    scheduler.add(first)
    scheduler.add(second)
    assert [len(span.tokens) for span in scheduler.schedule()] == [8, 4]


def test_a_running_stream_gets_a_token_in_every_step_of_a_long_prefill():
    scheduler = Scheduler(
        BlockManager(SPECS, {FULL: 100}, BLOCK),
        max_sequences=2,
        max_tokens=64,
        max_logits=2,
        max_tokens_beside_streams=16,
    )
    scheduler.add(stream := Sequence(range(50)))
    assert [len(span.tokens) for span in scheduler.schedule()] == [50]
    stream.append(1)
    scheduler.add(Sequence(range(1, 200)))
    for _ in range(10):
        assert [(span.sequence is stream, len(span.tokens)) for span in scheduler.schedule()] == [
            (True, 1),
            (False, 15),
        ]
        stream.append(1)


def test_the_cache_touches_no_more_memory_than_it_is_allowed():
    scheduler = make(blocks=1000, max_idle=6)
    for start in range(50):
        scheduler.add(sequence := Sequence(range(start, start + 12)))
        scheduler.schedule()
        scheduler.remove(sequence)
    assert scheduler.block_manager.groups[FULL].num_touched <= 6 + 3


def test_ngram_proposals():
    def propose(tokens, limit=8):
        return ngram.propose(array("i", tokens), limit).tolist()

    assert propose([1, 2, 3, 4, 5, 6, 7, 9, 1, 2, 3]) == [4, 5, 6]
    assert propose([1, 2, 3, 4, 5, 6, 7, 9, 1, 2, 3], 2) == [4, 5]
    assert propose([5] * 12) == [5] * 8
    assert propose([1, 2, 3, 4, 2, 3]) == propose([1]) == []
    assert propose([256, 256, 256, 0, 7, 1, 1, 1]) == []  # the same bytes, across the ids' borders


def test_the_lowest_priority_starts_first_and_equals_in_order():
    scheduler = Scheduler(BlockManager(SPECS, {FULL: 16}, 4), max_sequences=8, max_tokens=64, max_logits=8)
    for token, priority in enumerate([0, 5, -1, 0, 5, -1]):
        sequence = Sequence([token])
        sequence.priority = priority
        scheduler.add(sequence)
    assert [span.tokens[0] for span in scheduler.schedule()] == [2, 5, 0, 3, 1, 4]
