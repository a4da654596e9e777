"""The check at load sees faults that spare most rows."""

import pytest
import torch

from support.families import save_family
from tsllm import LLM
from tsllm.errors import UnsuitedError
from tsllm.runners.hf.load_check import LoadCheck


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


class Faulty:
    def __init__(self, runner, fault):
        self.run = lambda spans: fault(runner.run, spans)


@pytest.mark.parametrize("family", ["gemma", "mixtral"])
@pytest.mark.parametrize(
    "fault",
    [one_nan, third_block_lands_on_the_first, two_sequences_share_their_last_block, a_single_token_misses_a_new_block],
)
def test_faults(family, fault, tmp_path):
    save_family(tmp_path, family, sliding_window=None)
    runner = LLM(tmp_path, runner="packed").model.engine.runner
    check = LoadCheck(LLM(tmp_path, runner="sequential").model.engine.runner._decoder, 256, "float32")
    with pytest.raises(UnsuitedError, match="not finite" if fault is one_nan else "logits differ"):
        check.confirm(Faulty(runner, fault))
    check.confirm(runner)
