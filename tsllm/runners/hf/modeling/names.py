"""A checkpoint's tensors under the names that the model gives them.

transformers renames, stacks and splits tensors as it loads them. These are its own rules, applied to
one parameter at a time.
"""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from tsllm.checkpoints.bridge import TORCH_TYPES, from_torch, to_torch
from tsllm.checkpoints.formats.safetensors import Tensor
from tsllm.errors import ModelError


def model_named(model: Any, tensors: Mapping[str, Tensor], *, converted: bool) -> dict[str, Tensor]:
    """`converted` says that the tensors have been through this before; some rules must not apply twice."""
    slots = model.state_dict()
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    named: dict[str, Tensor] = {}
    groups: dict[str, list[tuple[str, str]]] = defaultdict(list)  # by the first target: each key, and its pattern
    for key in sorted(tensors, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, slots)
        if key in slots and (converted or name not in slots):
            name, pattern = key, None
        if pattern is None or name not in slots:
            named[name] = tensors[key]
        elif tensors[key].is_readable:
            groups[name].append((key, pattern))
        else:
            raise ModelError(f"{key} is {tensors[key].dtype}, which tsllm cannot run. Use the original model.")

    def convert(first: str, read: Callable[[Tensor], torch.Tensor]) -> dict[str, torch.Tensor]:
        rule = copy.deepcopy(next(each for each in reversed(converters) if groups[first][0][1] in each.source_patterns))
        for key, pattern in groups[first]:
            rule.add_tensor(first, key, pattern, functools.partial(read, tensors[key]))
        try:
            results = rule.convert(first, model=model, config=model.config)
        except Exception as error:  # the rules are code, and run on whatever the files hold
            raise ModelError(f"The tensors that make up {first} do not fit together: {error}") from None
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}

    held: dict[str, dict[str, torch.Tensor]] = {}

    def fetch(first: str, name: str) -> torch.Tensor:
        if first not in held:
            held.clear()
            held[first] = convert(first, to_torch)
        return held[first][name]

    for first in groups:
        for name, like in convert(first, _shape_only).items():
            named[name] = from_torch(like, functools.partial(fetch, first, name))
    return named


def _shape_only(tensor: Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=TORCH_TYPES[tensor.dtype], device="meta")
