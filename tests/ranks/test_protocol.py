"""What the leader and its followers tell each other, among three real processes."""

import json
from array import array

import pytest

from support.ranks import run_ranks
from tsllm.runners.ranks import decode_step, encode_step, on_all_ranks
from tsllm.scheduling.cache_specs import FULL, WINDOW
from tsllm.scheduling.sequence import Sequence, Span, Store

SCRIPT = """
import json, os, torch
from array import array
from support.ranks import fork_ranks
from tsllm.errors import SettingsError
from tsllm.runners.process_group import Ranks
from tsllm.runners.ranks import lead_or_follow, on_all_ranks
from tsllm.scheduling.sequence import Sequence, Span

def say(*words):
    os.write(1, json.dumps([ranks.rank, *words]).encode() + b"\\n")

class Runner:
    vocab_size = 9

    def run(self, spans):
        say("run", list(spans[0].tokens))

    def start(self, spans, sampled):
        say("start", list(spans[0].tokens), sampled.tolist())

def load(name, failing=(), kind="settings"):
    if ranks.rank in failing:
        raise {"settings": SettingsError, "other": OSError}[kind](f"no {name}")
    say("load", name)
    return ranks.rank

fork_ranks(3)
ranks = Ranks(3, None)
command = on_all_ranks(ranks, "load", load)
leader, follow = lead_or_follow(Runner(), ["full"], ranks)
if follow:
    follow()
leader.run([Span(Sequence(()), 0, array("i", [5, 6]), 1)])
for arguments in (["a"], ["b", [2]], ["c", [1, 2], "other"], ["d", [0, 2], "other"], [b"e"]):
    try:
        say("returned", command(*arguments))
    except Exception as error:
        say("raised", type(error).__name__, str(error))
leader.start([Span(Sequence(()), 2, array("i", [-2]), 1)], torch.tensor([7, 8], dtype=torch.int32))
command("last")
"""


@pytest.fixture(scope="module")
def said():
    """Each rank's exit status, and what it did."""
    *lines, statuses = map(json.loads, run_ranks(SCRIPT).stdout.splitlines())
    return [(status, [line[1:] for line in lines if line[0] == rank]) for rank, status in enumerate(statuses)]


def test_followers_get_steps_and_commands_in_order_and_outlive_a_failed_command(said):
    first, last = [["run", [5, 6]], ["load", "a"]], [["start", [-2], [7, 8]], ["load", "last"]]
    assert said[1][1] == [*first, ["load", "b"], ["load", "d"], *last]
    assert said[2][1] == [*first, *last]


def test_the_leader_learns_which_rank_failed_and_why(said):
    assert [line[1:] for line in said[0][1] if line[0] in ("returned", "raised")] == [
        [0],
        ["SettingsError", "no b (on rank 2)"],
        ["ModelError", "OSError: no c (on rank 1)"],
        ["OSError", "no d"],
        ["TypeError", "Object of type bytes is not JSON serializable"],
    ]


def test_followers_end_when_the_leader_has_gone(said):
    assert [status for status, _ in said] == [0, 1, 1]


def test_with_one_rank_a_command_is_its_function():
    assert on_all_ranks(None, "print", print) is print


def test_a_step_arrives_whole():
    one, other = Sequence(()), Sequence(())
    one.block_tables.update({FULL: array("i", [4, 2]), WINDOW: array("i", [-1, 9])})
    other.use_blocks([7])
    other.adapter = 3
    spans = [
        Span(one, 17, array("i", [5, 6, 7]), 2, 4, (Store(1, 8), Store(3, 4))),
        Span(other, 0, array("i", [-1]), 0),
    ]
    got, num_sampled = decode_step(encode_step(spans, [FULL, WINDOW], 6), [FULL, WINDOW])
    assert num_sampled == 6
    assert [span[1:] for span in got] == [span[1:] for span in spans]
    assert [(span.sequence.adapter, span.sequence.block_tables) for span in got] == [
        (0, {FULL: array("i", [4, 2]), WINDOW: array("i", [-1, 9])}),
        (3, {FULL: array("i", [7]), WINDOW: array("i", [7])}),
    ]
