"""Adapters and images on transformers' modules, as hooks that look up whose rows a forward holds."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from tsllm.checkpoints.formats.safetensors import Tensor
from tsllm.checkpoints.lora import Changes
from tsllm.runners.details import given_embeddings
from tsllm.runners.hf.modeling.decoder import Decoder


def take_given_embeddings(decoder: Decoder) -> None:
    def hook(module: Any, inputs: Any, out: torch.Tensor) -> None:
        for rows, embeddings in given_embeddings(decoder.spans):
            out[0, rows] = torch.tensor(embeddings[:, 0]).to(out)

    decoder.model.get_input_embeddings().register_forward_hook(hook)


class AdapterHooks:
    """Adds each adapter's products to its own rows of the linear layers that it changes."""

    def __init__(self, decoder: Decoder, adapters: Sequence[Changes]) -> None:
        self._decoder = decoder
        self._rows: dict[int, torch.Tensor] = {}  # by adapter, in this forward
        self._kept_rows: dict[int, torch.Tensor] = {}  # the same among those that get logits
        decoder.model.register_forward_pre_hook(self._find_rows, with_kwargs=True)

        def load(factor: Tensor, scale: float = 1.0) -> torch.Tensor:
            return torch.from_numpy(factor.read_floats() * scale).to(decoder.device, decoder.placement.dtype).T

        for name in {name for changes in adapters for name in changes}:
            own = {number: changes[name] for number, changes in enumerate(adapters, 1) if name in changes}
            factors = {number: (load(each.down), load(each.up, each.scale)) for number, each in own.items()}
            module = decoder.model.get_submodule(name.removesuffix(".weight"))
            module.register_forward_hook(functools.partial(self._add, factors))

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

    def _add(self, factors: dict[int, Any], module: Any, inputs: Any, out: torch.Tensor) -> None:
        is_head = module is self._decoder.model.get_output_embeddings()
        for number, rows in (self._kept_rows if is_head else self._rows).items():
            if number in factors:
                down, up = factors[number]
                out.index_add_(-2, rows, inputs[0].index_select(-2, rows) @ down @ up)
