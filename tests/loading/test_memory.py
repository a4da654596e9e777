import logging
from dataclasses import replace

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.models import smol_folder
from tsllm import LLM
from tsllm.errors import SettingsError
from tsllm.loading.backends.hf import neediest
from tsllm.loading.memory import plan_memory
from tsllm.runners.base import Footprint
from tsllm.scheduling.cache_specs import FULL, STATE, WINDOW, CacheSpec, RecurrentSpec, SlidingWindowSpec
from tsllm.settings import Settings
from tsllm.utils.sizes import MIB

SIZE = Footprint(
    weight_bytes=1000 * MIB, working_bytes=36 * MIB, groups=(CacheSpec(FULL, MIB),), block_size=16, max_positions=4096
)


def plan(available, **settings):
    return plan_memory(SIZE, Settings.parse(settings), available * MIB)


def test_the_cache_takes_half_of_what_is_left_and_no_more_than_it_can_use():
    assert plan(3100).num_blocks == 1000
    assert plan(100_000, max_num_seqs=2, prefix_cache_bytes=0).num_blocks == 2 * 256
    assert "3 full-length requests of 4096 tokens fit" in plan(3100).describe()


def test_a_tight_limit_shortens_the_context_unless_it_was_asked_for():
    assert plan(1400).max_model_len == 4096
    assert plan(1200).max_model_len == 90 * 16
    with pytest.raises(SettingsError, match="Lower max_model_len to 1440"):
        plan(1200, max_model_len=4096)


@pytest.mark.parametrize(
    ("available", "settings", "message"),
    [
        (900, {}, "900 MiB is available"),
        (2000, {"kv_cache_memory_bytes": "4GiB"}, "left beside"),
        (9000, {"max_model_len": 5000}, "only 4096"),
    ],
)
def test_what_cannot_fit_is_refused(available, settings, message):
    with pytest.raises(SettingsError, match=message):
        plan(available, **settings)


def test_the_plan_is_logged_and_the_cache_is_not_touched_at_load(caplog):
    before = psutil.Process().memory_info().rss
    with caplog.at_level(logging.INFO), LLM(smol_folder(), kv_cache_memory_bytes="1GiB") as llm:
        assert psutil.Process().memory_info().rss - before < llm.model.plan.footprint.weight_bytes + 150 * MIB
    assert "Memory plan: weights 257 MiB" in caplog.text


GROUPS = CacheSpec(FULL, MIB // 4), SlidingWindowSpec(WINDOW, MIB, 1024, 70), RecurrentSpec(STATE, 20 * MIB)
HYBRID = Footprint(1000 * MIB, 36 * MIB, GROUPS, 16, 32768)


@given(st.integers(1122, 6000), st.integers(1, 64), st.sampled_from([0, MIB // 4]), st.booleans())
def test_the_groups_fit_the_memory_and_hold_one_request_of_the_length_that_is_served(available, sequences, full, state):
    size = replace(HYBRID, groups=GROUPS if state else GROUPS[:2]).with_block_bytes(full)
    made = plan_memory(size, Settings(max_num_seqs=sequences), available * MIB)
    blocks = -(-made.max_model_len // 16)
    assert size.bytes_of(made.caches) <= (available - 1100) * MIB
    assert made.caches[FULL] >= blocks
    assert made.caches[WINDOW] >= min(blocks, 70)
    assert bool(made.caches[STATE]) == bool(state)
    assert (made.max_model_len == 32768) == (size.cache_bytes(32768) <= (available - 1100) * MIB * 9 // 10)


def test_with_room_to_spare_every_sequence_has_its_state_and_its_window():
    made = plan_memory(HYBRID, Settings(), 200_000 * MIB)
    assert made.caches[STATE] == 64 + made.idle[STATE] > 64
    assert made.caches[WINDOW] == 64 * 70 + made.idle[WINDOW]
    assert HYBRID.bytes_of(made.idle) <= 500 * MIB


def test_ranks_plan_for_the_one_that_needs_most():
    class TwoRanks:
        def most(self, value):
            return max(value, 500 * MIB)  # what the other rank reports of everything

    needs = neediest(SIZE, TwoRanks())
    assert (needs.weight_bytes, needs.working_bytes) == (1000 * MIB, 500 * MIB)
