"""Adapters and images on transformers' modules, as hooks that look up whose rows a forward holds."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from tsllm.checkpoints.lora import Changes
from tsllm.runners.adapters import add_all, num_parameters
from tsllm.runners.details import given_embeddings
from tsllm.runners.hf.modeling.decoder import Decoder

FactorPair = tuple[torch.Tensor, ...]  # down as [inputs, rank], and the scaled up as [rank, outputs]


def take_given_embeddings(decoder: Decoder) -> None:
    def hook(module: Any, inputs: Any, out: torch.Tensor) -> None:
        for rows, embeddings in given_embeddings(decoder.spans):
            out[0, rows] = torch.tensor(embeddings[:, 0]).to(out)

    decoder.model.get_input_embeddings().register_forward_hook(hook)


class AdapterHooks:
    """The AdapterHost of transformers' modules. Only a layer that some adapter changes has a hook."""

    def __init__(self, decoder: Decoder, adapters: Sequence[Changes] = (), rank: int = 0) -> None:
        """`rank` is this process's, with tensor parallelism."""
        self._decoder, self._rank = decoder, rank
        self._rows: dict[int, torch.Tensor] = {}  # by adapter, in this forward
        self._kept_rows: dict[int, torch.Tensor] = {}  # the same among those that get logits
        self._layers: dict[str, tuple[RemovableHandle, dict[int, FactorPair]]] = {}  # by the name of a weight
        self._finder: RemovableHandle | None = None
        add_all(self, adapters)

    def adapter_bytes(self, changes: Changes) -> int:
        return int(num_parameters(changes) * self._decoder.placement.dtype.itemsize)

    def prepare_adapter(self, changes: Changes) -> dict[str, FactorPair]:
        decoder, prepared = self._decoder, {}
        for name, change in changes.items():
            down, up, layout = change.down.read_floats(), change.up.read_floats() * change.scale, decoder.layouts[name]
            # A rank holds some outputs or some inputs of a divided layer, and the same part of the change to it.
            first_input = self._rank * layout.inputs % down.shape[1]
            first_output = self._rank * layout.outputs % len(up)
            own = down[:, first_input : first_input + layout.inputs], up[first_output : first_output + layout.outputs]
            try:
                prepared[name] = tuple(torch.tensor(x).to(decoder.device, decoder.placement.dtype).T for x in own)
            except torch.OutOfMemoryError as error:
                raise MemoryError(str(error)) from error
        return prepared

    def add_adapter(self, number: int, prepared: dict[str, FactorPair]) -> None:
        model = self._decoder.model
        self._finder = self._finder or model.register_forward_pre_hook(self._find_rows, with_kwargs=True)
        for name, factors in prepared.items():
            if name not in self._layers:
                module, by_number = model.get_submodule(name.removesuffix(".weight")), dict[int, FactorPair]()
                # First, since a later hook may add up or gather the ranks' outputs.
                hook = module.register_forward_hook(functools.partial(self._add, by_number), prepend=True)
                self._layers[name] = hook, by_number
            self._layers[name][1][number] = factors

    def remove_adapter(self, number: int) -> None:
        for name, (hook, by_number) in list(self._layers.items()):
            by_number.pop(number, None)
            if not by_number:
                hook.remove()
                del self._layers[name]
        if self._finder and not self._layers:
            self._finder.remove()
            self._finder = None

    def _find_rows(self, model: Any, inputs: Any, options: dict[str, Any]) -> None:
        spans = self._decoder.spans
        if not (used := {span.sequence.adapter for span in spans} - {0}):
            self._rows = self._kept_rows = {}
            return
        numbers = torch.tensor(
            [span.sequence.adapter for span in spans for _ in span.tokens], device=self._decoder.device
        )
        kept = numbers[options.get("logits_to_keep", slice(None))]
        self._rows, self._kept_rows = ({n: (each == n).nonzero()[:, 0] for n in used} for each in (numbers, kept))

    def _add(self, factors: dict[int, FactorPair], module: Any, inputs: Any, out: torch.Tensor) -> None:
        is_head = module is self._decoder.model.get_output_embeddings()
        for number, rows in (self._kept_rows if is_head else self._rows).items():
            if number in factors:
                down, up = factors[number]
                out.index_add_(-2, rows, inputs[0].index_select(-2, rows) @ down @ up)
