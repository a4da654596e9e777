"""Recognises a published checkpoint's quantization scheme, and hands each matrix to that scheme's decoder."""

import functools
import re
from collections.abc import Mapping
from dataclasses import replace

from tsllm.checkpoints.formats import mlx_layout
from tsllm.checkpoints.formats.safetensors import FLOAT_FORMATS, Tensor
from tsllm.checkpoints.quantization import (
    stored_quantization,
)
from tsllm.checkpoints.quantized import bitsandbytes, mlx, modelopt
from tsllm.checkpoints.quantized.floats import mxfp4_experts, packed_floats, scaled
from tsllm.checkpoints.quantized.integers import awq, gptq, packed_integers
from tsllm.checkpoints.quantized.parts import Parts
from tsllm.checkpoints.quantized.scheme_options import (
    SCHEMES,
    Options,
    scheme_options,
    unreadable_options,
)
from tsllm.errors import ModelError, shown

_PART = re.compile(
    r"(.*)\.(qweight|qzeros|scales|g_idx)|(.*?)_(packed|shape|zero_point|g_idx|blocks|scales|(?:global_)?scale|scale_inv)"
)
# These round activations or the KV cache, which we do in our own way.
_FOR_ACTIVATIONS = re.compile(
    r".*[._]((input|output|activation|[qkv]|kv)_(global_)?(scale|zero_point)|input_scale_ub|[kv]_proj\.[kv]_bias)"
)
# These keep a matrix's values under its usual name, and each names the other parts in its own way.
_OWN_NAMES = {"bitsandbytes": bitsandbytes, "mlx": mlx, "modelopt": modelopt}
_MODELOPT_STACKS = ("gpt_oss", "llama4", "llama4_text")  # whose experts it exports in a layout of their own


def published_scheme(config: Options) -> str | None:
    """The name of another program's scheme. One that cannot be read is refused, from config.json alone."""
    options = scheme_options(config)
    if not options or stored_quantization(config):
        return None
    name = options.get("quant_method", options) if isinstance(options, dict) else options
    advice = "Use the original model, with --quantize int8 or int4."
    if not isinstance(name, str) or name not in SCHEMES:
        known = ", ".join(SCHEMES)
        raise ModelError(f"The weights are quantized with {shown(name)}, and tsllm reads {known} and GGUF. {advice}")
    try:
        wrong = next(unreadable_options(options), None)
    except (AttributeError, TypeError):
        raise ModelError(f"config.json's quantization_config is not in the form that {name} writes.") from None
    if wrong:
        key, value = wrong
        raise ModelError(
            f"The weights are quantized with {name} and {key} {shown(value)}, which tsllm cannot read. {advice}"
        )
    if name == "mlx":
        mlx_layout.check_config(config)
    if name == "modelopt" and (family := config.get("model_type")) in _MODELOPT_STACKS:
        raise ModelError(f"The weights are quantized with modelopt, whose {family} experts tsllm cannot read. {advice}")
    return name


def decoded(tensors: Mapping[str, Tensor], config: Options) -> dict[str, Tensor]:
    """The tensors, with each matrix's parts replaced by one float tensor under its usual name."""
    options, result = scheme_options(config), {}
    matrices: dict[str, Parts] = {}
    reader = _OWN_NAMES.get(options["quant_method"])
    for name, tensor in tensors.items():
        if _FOR_ACTIVATIONS.fullmatch(name):
            continue
        if part := reader.part_of(name) if reader else _part_of(name, tensors):
            matrices.setdefault(part[0], {})[part[1]] = tensor
        else:
            result[name] = replace(tensor, origin=FLOAT_FORMATS.get(tensor.dtype))
    read_whole = functools.lru_cache(2)(Tensor.read)  # for a matrix whose rows are its inputs
    for name, parts in matrices.items():
        try:
            if reader:
                result[name] = reader.decode(name, result[name], parts, config)
            elif "qweight" in parts:
                result[name] = (awq if options["quant_method"] == "awq" else gptq)(parts, options, read_whole)
            elif "blocks" in parts:
                result[name] = mxfp4_experts(parts)
            elif "packed" in parts:
                is_floats = parts["packed"].dtype == "U8"
                result[name] = packed_floats(parts) if is_floats else packed_integers(parts, options)
            else:
                result[name] = scaled(result[name], parts, options)
        except ModelError:
            raise
        except (KeyError, ValueError, IndexError, TypeError, ArithmeticError) as error:
            reason = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ModelError(f"The tensors of {name} do not fit {options['quant_method']}: {reason}.") from None
    return result


def _part_of(name: str, tensors: Mapping[str, Tensor]) -> tuple[str, str] | None:
    """The matrix that a tensor belongs to, and which of its parts it is."""
    match = _PART.fullmatch(name)
    if match and match[1]:
        return f"{match[1]}.weight", match[2]
    if match and any(match[3] + end in tensors for end in ("", "_packed", "_blocks")):
        return match[3], match[4]
    return None
