"""The check at load sees faults that spare most rows."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from support.families import save_family
from tsllm import LLM
from tsllm.errors import UnsuitedError
from tsllm.loading.backends import opening
from tsllm.runners.base import RunnerOutput
from tsllm.runners.hf.load_check import LoadCheck
from tsllm.runners.hf.packed.layers import PAGED


def one_nan(run, spans):
    logits = torch.as_tensor(run(spans)).clone()
    if spans[0].position == 18:
        logits[0, 5] = torch.nan
    return logits


def third_block_lands_on_the_first(run, spans):
    for span in spans:
        span.sequence.blocks[2] = span.sequence.blocks[0]
    return run(spans)


def two_sequences_share_their_last_block(run, spans):
    for span in spans:
        span.sequence.blocks[2] = 0
    return run(spans)


def a_single_token_misses_a_new_block(run, spans):
    """Its keys go elsewhere, so later tokens read whatever the block held."""
    moved = [span for span in spans if len(span.tokens) == 1 and span.position == 16]
    for span in moved:
        span.sequence.blocks[1:] = span.sequence.blocks[:0:-1]
    logits = run(spans)
    for span in moved:
        span.sequence.blocks[1:] = span.sequence.blocks[:0:-1]
    return logits


def one_row_is_zero(run, spans):
    logits = torch.as_tensor(run(spans)).clone()
    if spans[0].position == 18:
        logits[0] = 0
    return logits


def one_row_is_a_little_off(run, spans):
    logits = torch.as_tensor(run(spans)).clone()
    if spans[0].position == 18:
        logits[0] *= 1.01
    return logits


PAGING_FAULTS = third_block_lands_on_the_first, two_sequences_share_their_last_block, a_single_token_misses_a_new_block


class Faulty:
    def __init__(self, runner, fault):
        self.run = lambda spans: RunnerOutput(fault(lambda spans: runner.run(spans).logits, spans))


@pytest.mark.parametrize("family", ["gemma", "mixtral"])
@pytest.mark.parametrize(
    "fault",
    [one_nan, one_row_is_zero, one_row_is_a_little_off, *PAGING_FAULTS],
)
def test_faults(family, fault, tmp_path):
    save_family(tmp_path, family, sliding_window=None)
    runner = LLM(tmp_path, runner="packed").model.engine.runner
    check = LoadCheck(LLM(tmp_path, runner="sequential").model.engine.runner._decoder, 256, "float32")
    with pytest.raises(UnsuitedError, match="not finite" if fault is one_nan else "logits differ"):
        check.confirm(Faulty(runner, fault))
    check.confirm(runner)


class OtherChoices(TorchFunctionMode):
    """Every so many times, a router's last choices go to its worst experts, as if by ties."""

    def __init__(self, every):
        super().__init__()
        self.every, self.calls = every, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        is_choice = function in (torch.topk, torch.Tensor.topk, torch.Tensor.max) and isinstance(result, tuple)
        self.calls += is_choice
        if is_choice and self.calls % self.every == 0:
            worst = args[0].masked_fill(args[0].isinf(), torch.inf).argmin(-1)
            result.indices[..., -1] = worst
        return result


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3", "phimoe", "llama4_text"])
def test_a_token_that_takes_another_expert_is_no_fault_but_many_are(family, tmp_path, monkeypatch):
    """A plain router, one with groups, one without `topk`, and one whose experts are of their own kind."""
    save_family(tmp_path, family)
    runner = LLM(tmp_path, runner="sequential").model.engine.runner
    check = LoadCheck(runner._decoder, 256, "float32")
    with OtherChoices(every=13):
        check.confirm(runner)
    with OtherChoices(every=1), pytest.raises(UnsuitedError, match="choices of experts differ"):
        check.confirm(runner)
    monkeypatch.setattr(check, "_routing", None)
    with OtherChoices(every=13), pytest.raises(UnsuitedError, match="logits differ"):
        check.confirm(runner)


@pytest.mark.parametrize("family", ["gemma", "mixtral"])
def test_sixteen_bits_hide_no_lost_row(family, tmp_path, monkeypatch):
    save_family(tmp_path, family)
    monkeypatch.setattr(opening, "_dtype", lambda *_: "bfloat16")  # as on a GPU
    runner = LLM(tmp_path, runner="packed").model.engine.runner
    runner.decoder.use_attention("eager")
    check = LoadCheck(runner.decoder, 256, "float32")
    runner.decoder.use_attention(PAGED)
    check.confirm(runner)
    with pytest.raises(UnsuitedError, match="in one row"):
        check.confirm(Faulty(runner, one_row_is_zero))
