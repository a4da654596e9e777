"""Checkpoints in the published schemes. Each packer takes a matrix, and gives its tensors and what they stand for.

compressed-tensors and transformers pack their own formats. AutoGPTQ and AutoAWQ do not run with today's transformers,
so packers.safetensors holds a few matrices that they packed. To make it again, with their wheels unpacked in WHEELS:

    PYTHONPATH=tests python -m support.packers WHEELS
"""

import re
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.pack_quantized import pack_to_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from support.models import edit_json

RECORDED = Path(__file__).with_suffix(".safetensors")
_LEFT_ALONE = re.compile(r"embed|lm_head|router|\.gate\.|_gate\.|in_proj_[ab]\.|vis(ual|ion)|projector")


class Scheme(NamedTuple):
    config: dict
    pack: Callable


def publish(original, folder, scheme):
    """Writes the quantized checkpoint in `folder`, and leaves its dequantized weights in `original`."""
    plain, packed = load_file(original / "model.safetensors"), {}
    for name, tensor in plain.items():
        if tensor.ndim == 2 and name.endswith(".weight") and not _LEFT_ALONE.search(name):
            parts, floats = scheme.pack(tensor)
            plain[name] = floats.float().contiguous()
            packed |= {name.removesuffix("weight") + key: part.contiguous().clone() for key, part in parts.items()}
        else:
            packed[name] = tensor
    save_file(plain, original / "model.safetensors", {"format": "pt"})
    write_checkpoint(folder, original, packed, scheme.config)


def write_checkpoint(folder, original, tensors, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_bytes((original / "config.json").read_bytes())
    edit_json(folder / "config.json", quantization_config=config)
    save_file(tensors, folder / "model.safetensors")


def gptq(bits=4, group_size=32, *, sym=True, desc_act=False, checkpoint_format="gptq"):
    def pack(matrix):
        groups = _groups(matrix.shape[1], group_size, shuffled=desc_act)
        integers, scales, zeros, floats = _rounded(matrix, bits, groups, sym=sym)
        stored_zeros = zeros - 1 if checkpoint_format == "gptq" else zeros
        parts = {"qweight": _words(integers, bits).T, "qzeros": _words(stored_zeros.T, bits)}
        return parts | {"scales": scales.T, "g_idx": groups}, floats

    options = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    return Scheme({"quant_method": "gptq", "checkpoint_format": checkpoint_format} | options, pack)


def awq(group_size=32):
    def interleaved(rows):
        return _words(rows.unflatten(1, (-1, 4, 2)).mT.flatten(1), 4)

    def pack(matrix):
        integers, scales, zeros, floats = _rounded(matrix, 4, _groups(matrix.shape[1], group_size), sym=False)
        return {"qweight": interleaved(integers.T), "qzeros": interleaved(zeros.T), "scales": scales.T}, floats

    return Scheme({"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm"}, pack)


def compressed(format_name, preset=None, **weights):
    """By one of the package's presets, or by the options of its weights."""
    if preset:
        scheme = preset_name_to_scheme(preset, ["Linear"])
    else:
        scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**weights))
    compressor, args = BaseCompressor.get_value_from_registry(format_name), scheme.weights

    def pack(matrix):
        sizes = {"tensor": matrix.shape, "channel": (1, matrix.shape[1]), "block": args.block_structure}
        tile = sizes.get(args.strategy, (1, args.group_size))
        peaks = [torch.nn.functional.max_pool2d(each[None], tile, ceil_mode=True)[0] for each in (-matrix, matrix)]
        low, high = (peak.flatten() if args.strategy == "tensor" else peak for peak in (-peaks[0], peaks[1]))
        state = {"weight": matrix, "input_scale": torch.ones(1)}
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(matrix.min(), matrix.max())
        scale, zero = calculate_qparams(low, high, args, state.get("weight_global_scale"))
        parts = compressor.compress(state | {"weight_scale": scale, "weight_zero_point": zero}, scheme)
        return parts, compressor.decompress(parts, scheme)["weight"]

    groups = {"group_0": scheme.model_dump(mode="json")}
    return Scheme({"quant_method": "compressed-tensors", "format": format_name, "config_groups": groups}, pack)


def fp8(**options):
    quantizer = types.SimpleNamespace(quantization_config=FineGrainedFP8Config(**options))

    def pack(matrix):
        parts = Fp8Quantize(quantizer).convert({"linear.weight": matrix})
        parts = {name.removeprefix("linear."): part for name, part in parts.items()}
        return parts, Fp8Dequantize(quantizer).convert(parts)["weight"]

    return Scheme(quantizer.quantization_config.to_dict(), pack)


def _groups(inputs, size, *, shuffled=False):
    order = torch.randperm(inputs, generator=torch.Generator().manual_seed(0)) if shuffled else torch.arange(inputs)
    return (order // (size if size > 0 else inputs)).int()


def _rounded(matrix, bits, groups, *, sym):
    """The unsigned integers, each group's scale and zero, and the floats that those give."""
    parts, top = [matrix[:, groups == group] for group in range(groups.max() + 1)], 2**bits - 1
    low, high = (torch.stack([extreme(part, 1) for part in parts], 1) for extreme in (torch.amin, torch.amax))
    scales = ((2 * torch.maximum(high, -low) if sym else high - low) / top).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if sym else (-low / scales).round().clamp(1, top)
    integers = (matrix / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    return integers, scales, zeros, (integers - zeros[:, groups]) * scales[:, groups]


def _words(unsigned, bits):
    return pack_to_int32((unsigned - 2 ** (bits - 1)).to(torch.int8), bits)


def _record(wheels):
    for package in ("auto_gptq", "auto_gptq.nn_modules", "awq", "awq.modules", "awq.modules.linear"):
        sys.modules[package] = types.ModuleType(package)  # without its __init__, which imports every model
        sys.modules[package].__path__ = [str(wheels.joinpath(*package.split(".")))]
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    torch.manual_seed(0)
    linear, tensors = torch.nn.Linear(64, 32, bias=False), {}
    cases = {"gptq-2": (2, False), "gptq-4": (4, False), "gptq-4-desc_act": (4, True), "gptq-8": (8, False)}
    for name, (bits, shuffled) in (cases | {"awq-4": (4, False)}).items():
        groups = _groups(64, 32, shuffled=shuffled)
        _, scales, zeros, linear.weight.data = _rounded(torch.randn(32, 64), bits, groups, sym=False)
        if name in cases:
            (layer := QuantLinear(bits, 32, 64, 32, bias=False)).pack(linear, scales.float(), zeros, groups)
            expected = layer(torch.eye(64))
        else:
            layer = WQLinear_GEMM.from_linear(linear, bits, 32, scales=scales.T.contiguous(), zeros=zeros.T)
            expected = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, bits, 32)
        own = layer.state_dict() | {"expected": expected.T.half()}
        tensors |= {f"{name}.{key}": tensor.contiguous().clone() for key, tensor in own.items()}
    save_file(tensors, RECORDED)


if __name__ == "__main__":
    _record(Path(sys.argv[1]))
