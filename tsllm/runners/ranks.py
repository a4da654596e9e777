"""The protocol between the ranks of tensor parallelism, for every runner.

Rank 0 is the leader: it schedules and samples. Each other rank is a follower, which waits for the leader's messages and
acts on them in order. A message's first byte says what it is:

- A step: the spans, as integers. Nothing is sent back. Tokens that a GPU is still sampling go from GPU to GPU, so no
  host waits for them.
- A command, such as to load an adapter: its name and arguments, as JSON. The leader learns whether any rank failed.
"""

import functools
import json
import logging
from array import array
from collections.abc import Callable
from collections.abc import Sequence as Listed
from typing import Any, NoReturn, ParamSpec, TypeVar, cast

import torch
import torch.distributed as dist

from tsllm import errors
from tsllm.runners.base import QueuingRunner, Runner, RunnerOutput
from tsllm.runners.process_group import Ranks, end_process
from tsllm.scheduling.sequence import Sequence, Span, Store

logger = logging.getLogger(__name__)

_STEP, _COMMAND = b"s", b"c"
_SPAN_FIELDS = 6

_Arguments = ParamSpec("_Arguments")
_Returned = TypeVar("_Returned")


def lead_or_follow(
    runner: Runner, paged_groups: Listed[str], ranks: Ranks | None
) -> tuple[Runner, Callable[[], NoReturn] | None]:
    """The runner for this rank's engine and, on a follower, the loop that it must run instead of the engine."""
    if ranks is None:
        return runner, None
    if ranks.rank == 0:
        return Leader(runner, paged_groups, ranks), None
    return runner, functools.partial(_follow, runner, paged_groups, ranks)


def on_all_ranks(
    ranks: Ranks | None, name: str, function: Callable[_Arguments, _Returned]
) -> Callable[_Arguments, _Returned]:
    """Register a command. Every rank does so while it loads, and the leader may then call the result between steps.

    That call runs each rank's `function` with the same arguments, which must be fit for JSON, and returns the leader's
    result. If some ranks fail, it raises the first one's error and undoes nothing. A function that can fail must not
    communicate with other ranks, since they would wait for the one that failed.
    """
    if ranks is None:
        return function
    ranks.commands[name] = function

    def command(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Returned:
        message = json.dumps([name, args, kwargs]).encode()
        try:
            ranks.send(_COMMAND + message)
            result, error = _run_command(message, ranks)
        except Exception:
            end_process()
        if error:
            raise error
        return cast(_Returned, result)

    return command


class Leader:
    """The runner of rank 0. It sends each step to the followers, and then computes its own share."""

    def __init__(self, runner: Runner, paged_groups: Listed[str], ranks: Ranks) -> None:
        self.vocab_size, self._runner, self._groups, self._ranks = runner.vocab_size, runner, paged_groups, ranks

    def run(self, spans: list[Span]) -> RunnerOutput:
        return self.start(spans, None)

    def start(self, spans: list[Span], sampled: torch.Tensor | None) -> RunnerOutput:
        """Only a QueuingRunner may be given `sampled`."""
        try:
            self._ranks.send(_STEP + encode_step(spans, self._groups, 0 if sampled is None else len(sampled)))
            return _run_step(self._runner, spans, sampled)
        except Exception:
            end_process()


def _follow(runner: Runner, paged_groups: Listed[str], ranks: Ranks) -> NoReturn:
    try:
        ranks.activate()
        while True:
            message = ranks.receive()
            if message.startswith(_COMMAND):
                _run_command(message[1:], ranks)
                continue
            spans, num_sampled = decode_step(message[1:], paged_groups)
            _run_step(runner, spans, torch.empty(num_sampled, dtype=torch.int32, device=ranks.device))
    except Exception:
        end_process()


def _run_step(runner: Runner, spans: list[Span], sampled: torch.Tensor | None) -> RunnerOutput:
    """On a follower, `sampled` receives the leader's tokens."""
    if sampled is None or not len(sampled):
        return runner.run(spans)
    dist.broadcast(sampled, 0)
    return cast(QueuingRunner, runner).start(spans, sampled)


def _run_command(message: bytes, ranks: Ranks) -> tuple[Any, Exception | None]:
    """This rank's result, and the error of the first rank that failed."""
    name, args, kwargs = json.loads(message)
    result = error = None
    try:
        result = ranks.commands[name](*args, **kwargs)
    except Exception as caught:
        error = caught
        if ranks.rank and not isinstance(error, errors.TsllmError):
            logger.exception("%s failed on rank %d", name, ranks.rank)
    first_failed = ranks.least(ranks.rank if error else ranks.size)
    if first_failed == ranks.rank:
        ranks.send(json.dumps([type(error).__name__, str(error)]).encode())
    elif first_failed < ranks.size:
        class_name, text = json.loads(ranks.receive(first_failed))
        if not (kind := getattr(errors, class_name, None)):
            kind, text = errors.ModelError, f"{class_name}: {text}"
        error = kind(f"{text} (on rank {first_failed})")
    return result, error


def encode_step(spans: list[Span], paged_groups: Listed[str], num_sampled: int) -> bytes:
    """All that a runner reads of text. Images and pooling are refused with several ranks, so they are not sent."""
    numbers = array("i", [num_sampled])
    for sequence, position, tokens, num_logits, state, stores in spans:
        numbers.extend((position, num_logits, state, sequence.adapter, len(tokens), len(stores)))
        numbers += tokens
        for store in stores:
            numbers.extend(store)
        for group in paged_groups:
            numbers.append(len(table := sequence.block_tables[group]))
            numbers += table
    return numbers.tobytes()


def decode_step(message: bytes, paged_groups: Listed[str]) -> tuple[list[Span], int]:
    numbers, spans, at = array("i", message), [], 1
    while at < len(numbers):
        sequence = Sequence(())
        position, num_logits, state, sequence.adapter, num_tokens, num_stores = numbers[at : (at := at + _SPAN_FIELDS)]
        tokens, stored = numbers[at : (at := at + num_tokens)], numbers[at : (at := at + 2 * num_stores)]
        for group in paged_groups:
            sequence.block_tables[group] = numbers[at + 1 : (at := at + 1 + numbers[at])]
        stores = tuple(map(Store, stored[::2], stored[1::2])) if stored else ()
        spans.append(Span(sequence, position, tokens, num_logits, state, stores))
    return spans, numbers[0]
