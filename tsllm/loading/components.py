"""What loading yields for any runner, and the sizes of a step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

from tsllm.loading.memory import MemoryPlan
from tsllm.loading.step_tokens import default_tokens
from tsllm.runners.adapters import AdapterHost
from tsllm.runners.base import PredictionRunner, Runner
from tsllm.runners.cpu.footprint import StepSize
from tsllm.sampling.base import Sampler
from tsllm.settings import Settings

if TYPE_CHECKING:  # it imports torch
    from tsllm.runners.process_group import Ranks

_LEAST_LOGIT_ROWS = 64


@dataclass(frozen=True)
class StepLimits:
    """The most that one step may hold."""

    sequences: int
    tokens: int
    tokens_beside_streams: int
    logits: int
    overshoot: int = 0  # further tokens, by which a step may finish a run that must not be parted

    @classmethod
    def of(cls, settings: Settings, threads: int | None, *, has_experts: bool = False) -> "StepLimits":
        """The limits for these settings. `threads` is None on a GPU."""
        usual, most = default_tokens(threads, settings.max_num_seqs, has_experts=has_experts)
        tokens = settings.max_num_batched_tokens or most
        logits = min(tokens, max(settings.max_num_seqs, _LEAST_LOGIT_ROWS))
        return cls(settings.max_num_seqs, tokens, settings.max_num_batched_tokens or usual, logits)

    def on_threads(self, threads: int) -> StepSize:
        return StepSize(self.tokens + self.overshoot, self.logits, self.sequences, threads)


@dataclass(frozen=True)
class Components:
    """A runner, and what the engine must know to drive it."""

    name: str  # of the runner
    detail: str  # for the log
    runner: Runner
    sampler: Sampler
    plan: MemoryPlan
    limits: StepLimits
    follow: Callable[[], NoReturn] | None = None  # on a rank other than 0: runs the steps that rank 0 sends
    draft: "Components | None" = None
    prediction_head: PredictionRunner | None = None
    is_batch_invariant: bool = False  # a row's logits are the same bits in any step, so drafts change no token
    queues_steps: bool = False  # the runner and the sampler can each start a step without waiting for it
    adapters: AdapterHost | None = None  # None if the runner takes none
    limit_threads: Callable[[int], None] = lambda count: None  # any thread may call it, with 1 or more
    ranks: "Ranks | None" = None  # with tensor parallelism
