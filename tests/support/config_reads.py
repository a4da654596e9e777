"""Finds out which keys of config.json transformers reads for a model, and which tsllm does."""

import ast
import copy
import inspect
import re
import sys
import textwrap
from collections import defaultdict
from unittest import mock

import torch
from transformers import AutoConfig, PreTrainedConfig

from tsllm.models.config import Config
from tsllm.models.registry import describe

# The files of transformers that take part in a forward pass. The others save, load, validate and generate.
_COMPUTING = ("/models/", "/masking_utils.py", "/cache_utils.py", "/modeling_rope_utils.py", "/modeling_layers.py")
# transformers reads these to initialize or train a model, to choose what it returns, or to place images and sound.
INERT = re.compile(
    r""".*(dropout|dropout_prob|pdrop) | initializer_range | router_(aux_loss_coef|jitter_noise) | auto_map | use_cache
    | output_(router_logits|attentions|hidden_states) | .*_token_(id|index) | (text|vision|audio)_config
    | image_grid_pinpoints | scale_factor""",
    re.VERBOSE,
)


def keys_of_transformers(saved, factory):
    """The keys at the top of config.json and those of its text_config, which is the same set if it has none.

    They are what the model's modules read while they are built and run on text, less the modules that never run, such
    as a tower's, and what the source of the configuration's class reads on any branch.
    """
    config = AutoConfig.for_model(**PreTrainedConfig._decode_special_floats(copy.deepcopy(saved)))
    reads, ran, original = defaultdict(set), set(), PreTrainedConfig.__getattribute__

    def recording(self, key):
        frame = sys._getframe(1)
        while frame.f_code.co_name in ("__getattribute__", "__getattr__"):
            frame = frame.f_back
        if "transformers" in (file := frame.f_code.co_filename) and any(part in file for part in _COMPUTING):
            reader = frame.f_locals.get("self")
            is_built = frame.f_code.co_name == "__init__" and isinstance(reader, torch.nn.Module)
            reads[type(self), reader if is_built else None].add(key)
        return original(self, key)

    with (
        mock.patch.object(PreTrainedConfig, "__getattribute__", recording),
        torch.nn.modules.module.register_module_forward_pre_hook(lambda module, _: ran.add(module)),
        torch.no_grad(),
    ):
        model = factory.from_config(config, attn_implementation="eager", experts_implementation="eager")
        model.eval()(torch.tensor([[5, 6, 7]]))

    def keys(kind):
        found = [keys for (owner, module), keys in reads.items() if owner is kind and module in (None, *ran)]
        names = {kind.attribute_map.get(key, key) for key in _in_source(kind).union(*found)}
        names |= {alias for alias, name in kind.attribute_map.items() if name in names}
        return {name for name in names if _can_be_a_key(kind, name)}

    return keys(type(config)), keys(type(config.get_text_config()))


def _in_source(kind):
    """Older spellings are taken from the keyword arguments, and some attributes matter only where others are null."""
    found = set()
    methods = [vars(kind)[name] for name in ("__post_init__", "convert_rope_params_to_dict") if name in vars(kind)]
    for node in ast.walk(ast.parse("".join(textwrap.dedent(inspect.getsource(each)) for each in methods))):
        match node:
            case ast.Attribute(ast.Name("self"), key, ast.Load()):
                found.add(key)
            case ast.Call(ast.Attribute(ast.Name("kwargs"), "get" | "pop"), [ast.Constant(key), *_]):
                found.add(key)
            case ast.Call(ast.Name("getattr" | "hasattr"), [ast.Name("self"), ast.Constant(key), *_]):
                found.add(key)
            case ast.Subscript(ast.Name("kwargs"), ast.Constant(key), ast.Load()):
                found.add(key)
    return found


def _can_be_a_key(kind, name):
    """Methods, computed properties and a class's own constants cannot."""
    is_constant = hasattr(PreTrainedConfig, name) and name not in ("per_layer_config", "is_encoder_decoder")
    value = getattr(kind, name, None)
    is_computed = callable(value) or (isinstance(value, property) and not value.fset)
    return not (name.startswith("_") or is_constant or is_computed)


class _Watched(dict):
    def __init__(self, values):
        super().__init__(values)
        self.read = set()

    def get(self, key, default=None):
        self.read.add(key)
        return super().get(key, default)

    def __contains__(self, key):
        self.read.add(key)
        return super().__contains__(key)


def keys_of_tsllm(saved, task="generate"):
    """The same two sets, of the keys that a description uses, refuses or accepts by name."""
    top, readers, original = _Watched(saved), [], Config.__init__

    def recording(self, *arguments):
        original(self, *arguments)
        readers.append(self)

    with mock.patch.object(Config, "__init__", recording):
        describe(top, task=task)
    text = set().union(*(reader.read for reader in readers))
    return (top.read, text) if "text_config" in saved else (text, text)
