"""Holds a model with experts to the routing of its own eager forward, during the check at load.

Rounding may settle a near tie between two experts either way, which changes that token and all later ones. With the
choices held, every row can be judged, and the choices that the runner would have made are counted apart.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tsllm.runners.hf.modeling.decoder import Decoder
from tsllm.runners.hf.modeling.shortcuts import is_experts
from tsllm.scheduling.sequence import Sequence


class HeldRouting(TorchFunctionMode):  # type: ignore[misc]
    """Nearly all routers choose with `topk`. For the others, what the experts are given is held."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self._decoder, self._has_topk = decoder, False
        self._recorded: dict[tuple[int, Hashable], torch.Tensor] = {}  # by sequence and call: a row for each token
        self._calls: Counter[Hashable] = Counter()  # in this forward
        self._numbers: dict[Sequence, int] = {}
        self._recording: int | None = None
        self._changed: dict[Hashable, list[torch.Tensor]] = defaultdict(list)  # by kind of call, for each choice
        self._tokens = 0

    @property
    def changed_share(self) -> float:
        """Of the choices in the last `holding`, those that the runner would have made otherwise, for the worst kind."""
        return max((float(torch.cat(each).float().mean()) for each in self._changed.values()), default=0)

    def recording(self, number: int) -> contextlib.AbstractContextManager[None]:
        """Around one forward of the whole sequence with this number."""
        self._recording = number
        return self._hooked()

    def holding(self, sequences: list[Sequence]) -> contextlib.AbstractContextManager[None]:
        """Around steps of the recorded sequences, which are given in the order of their numbers."""
        self._recording, self._numbers = None, {sequence: number for number, sequence in enumerate(sequences)}
        self._changed.clear()
        return self._hooked()

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function not in (torch.topk, torch.Tensor.topk):
            return result
        scores = args[0] if args else kwargs["input"]
        if result.indices.shape[:-1] != scores.shape[:-1] or self._tokens not in scores.shape[:2]:
            return result
        self._has_topk = True
        indices = self._held_choice((scores.shape[-1], result.indices.shape[-1]), result.indices)
        return type(result)((scores.gather(-1, indices), indices))

    @contextlib.contextmanager
    def _hooked(self) -> Iterator[None]:
        model = self._decoder.model
        with contextlib.ExitStack() as stack:
            stack.enter_context(model.register_forward_pre_hook(self._before_model, with_kwargs=True))
            for module in filter(is_experts, model.modules()):
                stack.enter_context(module.register_forward_pre_hook(self._before_experts, prepend=True))
            stack.enter_context(self)
            yield

    def _before_model(self, model: Any, args: Any, options: dict[str, Any]) -> None:
        self._calls.clear()
        self._tokens = options["input_ids"].numel()

    def _before_experts(self, module: Any, args: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        if self._has_topk or len(args) != 3:
            return args
        return args[0], self._held_choice("experts", args[1]), self._held("weights", args[2])

    def _held_choice(self, kind: Hashable, own: torch.Tensor) -> torch.Tensor:
        held = self._held(kind, own)
        self._changed[kind].append((own[..., None] != held[..., None, :]).all(-1).flatten())
        return held

    def _held(self, kind: Hashable, own: torch.Tensor) -> torch.Tensor:
        """A call that the eager forward did not make, such as one whose size follows the length, stays as it is."""
        self._calls[kind] += 1
        call, spans = (kind, self._calls[kind]), self._decoder.spans
        if self._recording is not None:
            self._recorded[self._recording, call] = own.reshape(self._tokens, -1).clone()
            return own
        if any((number, call) not in self._recorded for number in self._numbers.values()):
            return own
        rows = [self._recorded[self._numbers[s.sequence], call][s.position : s.position + len(s.tokens)] for s in spans]
        return torch.cat(rows).view(own.shape)
