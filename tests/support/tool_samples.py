"""Matrices and tiny models that bitsandbytes, mlx-lm and ModelOpt wrote, with what those tools make of them.

tool_samples.tar.xz has a folder for each. A matrix has its dequantized values in expected.npy, and a quantized
model has the tool's logits in logits.npy. To make it again, with those three packages installed:

    PYTHONPATH=tests python -m support.tool_samples
"""

import json
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from support.families import save_family
from support.gguf_samples import sample_tokenizer, with_fixed_weights
from support.models import reference_logits
from support.published import IDS

RECORDED = Path(__file__).with_suffix(".tar.xz")
PROMPT = IDS[:4]

# The shape, the arguments of bitsandbytes' Params4bit, and the bits that a weight then takes, if it is kept.
BNB_MATRICES = {
    "nf4": ((8, 128), {}, 4.25),
    "nf4 double": ((66, 128), {"blocksize": 32, "compress_statistics": True}, 4.5),
    "nf4 across rows": ((7, 96), {"blocksize": 128}, 4.5),
    "nf4 odd": ((7, 41), {}, None),
    "nf4 in bfloat16": ((8, 128), {"quant_storage": torch.bfloat16, "blocksize": 128}, 4.125),
    "nf4 in float32": ((8, 128), {"quant_storage": torch.float32}, 4.25),
    "nf4 experts": ((4, 2, 64), {}, 4.25),
    "fp4": ((8, 128), {"quant_type": "fp4"}, 4.25),
    "int8": ((8, 128), None, 8.5),
    "int8 odd": ((8, 40), None, None),
}
_MLX_SIZES = {2: 4.5, 3: 4.5, 4: 4.5, 5: 6, 6: None, 8: None}
# The mode, the bits and the group size; and again what a weight takes.
MLX_MATRICES = {
    **{f"{bits} bits": (("affine", bits, 64), size) for bits, size in _MLX_SIZES.items()},
    "groups of 32": (("affine", 4, 32), 5),
    "mxfp4": (("mxfp4", 4, 32), 4.5),
    "mxfp8": (("mxfp8", 8, 32), None),
    "nvfp4": (("nvfp4", 4, 16), None),
    "nvfp4 experts": (("nvfp4", 4, 16), None),
}
# By quant_algo, the name of ModelOpt's configuration.
MODELOPT_MATRICES = {
    "FP8": "FP8_DEFAULT_CFG",
    "FP8_PER_CHANNEL_PER_TOKEN": "FP8_PER_CHANNEL_PER_TOKEN_CFG",
    "FP8_PB_WO": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
    "W8A16": "INT8_WEIGHT_ONLY_CFG",
    "NVFP4": "NVFP4_DEFAULT_CFG",
    "MXFP4": "MXFP4_DEFAULT_CFG",
    "MXFP8": "MXFP8_DEFAULT_CFG",
}

_SMALL = {"num_hidden_layers": 1, "tie_word_embeddings": True, "intermediate_size": 64}
# The families whose tensors mlx-lm changes, with changes to their usual options.
MLX_LAYOUTS = {
    "deepseek_v3": {"v_head_dim": 32, "qk_nope_head_dim": 32},
    "gemma4_text moe": {"hidden_size_per_layer_input": 0},
    "glm4_moe": {},
    "gpt_oss": {"swiglu_limit": 7.0},
    "granitemoe": {"intermediate_size": 64},
    "granitemoehybrid": {"shared_intermediate_size": 96},
    "granitemoehybrid moe": {},
    "lfm2": {"conv_bias": False},
    "lfm2_moe": {},
    "minimax_m2": {},
    "mixtral": {"sliding_window": None},
    "nemotron_h moe": {},
    "qwen3_5_moe": {},
    "qwen3_next": {},
}
_PUBLISHED_KEYS = {
    "gemma4_text": {"global_head_dim": 32, "num_global_key_value_heads": 1},
    "glm4_moe": {"rope_scaling": None},
    "lfm2": {"block_dim": 64, "block_ff_dim": 96},
    "minimax_m2": {"shared_intermediate_size": 0, "rotary_dim": 8},
    "nemotron_h": {"hybrid_override_pattern": "M*E", "num_hidden_layers": 3},
    "qwen3_moe": {"num_experts": 4},
    "qwen3_next": {"full_attention_interval": 2},
    "qwen3_5_moe": {"full_attention_interval": 2},
}
# By tool and family: changes to its options, and the tool's own options.
MODELS = {
    "bitsandbytes llama": (_SMALL, {"llm_int8_skip_modules": ["lm_head", "model.layers.0.mlp.down_proj"]}),
    "bitsandbytes gpt2": ({"num_hidden_layers": 1, "hidden_size": 32}, {}),
    "mlx qwen3_moe": (_SMALL, {"model.layers.0.mlp.gate": 8, "model.layers.0.self_attn.v_proj": 6}),
    "modelopt llama": (_SMALL, "NVFP4_DEFAULT_CFG"),
}


def unpacked(folder):
    """A function from a sample's name to its folder."""
    with tarfile.open(RECORDED) as archive:
        for entry in archive:
            (path := folder / entry.name).parent.mkdir(exist_ok=True)
            path.write_bytes(archive.extractfile(entry).read())
    return lambda name: folder / name


def original(folder, family, changes):
    return with_fixed_weights(save_family(folder, family, **changes))


def _save_matrix(folder, tensors, expected, config):
    folder.mkdir()
    save_file({key: each.detach().contiguous().clone() for key, each in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": config}))
    np.save(folder / "expected.npy", np.asarray(expected, np.float32))


def _random(*shape):
    """A few different rows, which keeps the archive small."""
    rows = torch.randn(8, shape[-1], generator=torch.Generator().manual_seed(0)) * torch.linspace(0.01, 0.1, 8)[:, None]
    return rows[torch.arange(int(np.prod(shape[:-1]))) % 8].reshape(shape)


def _bnb_matrix(folder, shape, options):
    import bitsandbytes as bnb

    if options is None:
        layer = bnb.nn.Linear8bitLt(shape[1], shape[0], bias=False, has_fp16_weights=False)
        layer.weight = bnb.nn.Int8Params(_random(*shape), requires_grad=False)
        layer = layer.to("cpu")
        tensors = layer.state_dict(prefix="m.")
        expected = bnb.functional.int8_vectorwise_dequant(tensors["m.weight"], tensors["m.SCB"])
    else:
        layer = bnb.nn.Linear4bit(1, 1, bias=False)
        options = {"quant_type": "nf4", "compress_statistics": False} | options
        layer.weight = bnb.nn.Params4bit(_random(*shape), **options).to("cpu")
        tensors = layer.state_dict(prefix="m.")
        expected = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    _save_matrix(folder, tensors, expected, {"quant_method": "bitsandbytes"})


def _mlx_matrix(folder, mode, bits, size):
    import mlx.core as mx
    from mlx_lm.models.switch_layers import SwitchLinear

    options = {"group_size": size, "bits": bits, "mode": mode}
    if folder.name.endswith("experts"):
        (layer := SwitchLinear(128, 4, 2, bias=False)).weight = mx.array(_random(2, 4, 128).numpy())
        parts = dict(layer.to_quantized(**options, global_scale=True).parameters())
        each = zip(parts["weight"], parts["scales"], parts["global_scale"], strict=True)
        expected = mx.stack([mx.dequantize(w, s, global_scale=g, dtype=mx.float32, **options) for w, s, g in each])
    else:
        stored = mx.quantize(mx.array(_random(8, 128).numpy()).astype(mx.bfloat16), **options)
        parts = dict(zip(("weight", "scales", "biases"), stored, strict=False))
        wide = (each.astype(mx.float32) if each.dtype == mx.bfloat16 else each for each in stored)
        expected = mx.dequantize(*wide, dtype=mx.float32, **options)
    _save_matrix(folder, {}, expected, options)
    mx.save_safetensors(str(folder / "model.safetensors"), {f"m.{key}": part for key, part in parts.items()})


def _modelopt_export(model, folder, preset):
    """Returns ModelOpt's own dequantization of each matrix."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization import qtensor

    model.config.dtype = torch.float32
    mtq.quantize(model, getattr(mtq, preset), lambda each: each(torch.tensor([IDS])))
    shapes = {name: each.weight.shape for name, each in model.named_modules() if name.endswith("_proj")}
    export_hf_checkpoint(model, export_dir=folder)
    stored, floats = load_file(folder / "model.safetensors"), {}
    kind = getattr(qtensor, f"{preset.partition('_')[0]}QTensor")
    for name, shape in shapes.items():
        scale, tiles = stored[f"{name}.weight_scale"], {-1: 128, -2: 128} if "BLOCKWISE" in preset else None
        options = {
            "scale": scale.reshape(-1, 1) if scale.ndim < 2 else scale.reshape(len(scale), -1),
            "block_sizes": tiles,
        }
        if preset.startswith(("NV", "MX")):
            options["block_sizes"] = {-1: 16 if preset.startswith("NV") else 32}
            options["double_scale"] = stored.get(f"{name}.weight_scale_2")
        floats[f"{name}.weight"] = kind(shape, torch.float32, stored[f"{name}.weight"]).dequantize(**options)
    return floats


def _modelopt_matrix(folder, preset):
    """It is one of a model's, and keeps the model's quantization_config."""
    rows = 256 if "BLOCKWISE" in preset else 8
    sizes = {"hidden_size": max(rows, 32), "intermediate_size": 256, "head_dim": 64}
    model, name = (
        original(scratch := folder.with_suffix(".whole"), "llama", _SMALL | sizes),
        "model.layers.0.mlp.down_proj",
    )
    matrix = model.get_parameter(f"{name}.weight").data
    matrix.copy_(_random(*matrix.shape))[128:] *= 3
    expected = _modelopt_export(model, scratch, preset)[f"{name}.weight"]
    tensors = {
        key.replace(name, "m"): each for key, each in load_file(scratch / "model.safetensors").items() if name in key
    }
    _save_matrix(folder, tensors, expected, json.loads((scratch / "config.json").read_text())["quantization_config"])


def _modelopt_model(model, source, folder, preset):
    plain = AutoModelForCausalLM.from_pretrained(source)
    plain.load_state_dict(_modelopt_export(model, folder, preset), strict=False)
    return reference_logits(plain, PROMPT)


def _bnb_model(model, source, folder, options):
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True} | options
    config = BitsAndBytesConfig(load_in_4bit=True, **options)
    quantized = AutoModelForCausalLM.from_pretrained(source, quantization_config=config, device_map="cpu")
    quantized.save_pretrained(folder)
    return reference_logits(quantized.dequantize(torch.float32), PROMPT)


def _as_published(model, folder):
    """mlx-lm reads the publishers' files, which transformers no longer writes."""
    config, family = json.loads((folder / "config.json").read_text()), model.config.model_type
    text = config.get("text_config", config)
    rope = text.get("rope_parameters") or {}
    text |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    text |= _PUBLISHED_KEYS.get(family, {})
    if family == "granitemoehybrid":
        text["layer_types"] = ["attention" if kind == "full_attention" else "mamba" for kind in text["layer_types"]]
    (folder / "config.json").write_text(json.dumps(config))
    tensors = model.state_dict()
    if family == "gpt_oss":  # which mlx-lm takes with a row for each output, as MXFP4 has it
        tensors |= {f"{name}.weight": tensors.pop(name).mT for name in list(tensors) if name.endswith("_proj")}
    if family in ("gpt_oss", "qwen3_5_moe"):
        save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")


def _mlx_model(model, source, folder, widths):
    """`widths` has the matrices that do not get 4 bits. With None, nothing is quantized."""
    import mlx.core as mx
    import mlx_lm

    def predicate(path, module):
        return {"bits": widths[path], "group_size": 64} if path in widths else True

    _as_published(model, source)
    options = {"quantize": widths is not None, "q_group_size": 32, "quant_predicate": predicate}
    mlx_lm.convert(str(source), str(folder), dtype="float16" if widths else "float32", **options)
    loaded = mlx_lm.load(str(folder))[0]
    loaded.set_dtype(mx.float32)
    return np.array(loaded(mx.array([PROMPT]))[0])


def _record(scratch):
    def place(name):
        folders.append(scratch / name)
        return folders[-1]

    folders = []
    for name, (shape, options, _) in BNB_MATRICES.items():
        _bnb_matrix(place(f"bitsandbytes {name}"), shape, options)
    for name, (options, _) in MLX_MATRICES.items():
        _mlx_matrix(place(f"mlx {name}"), *options)
    for name, preset in MODELOPT_MATRICES.items():
        _modelopt_matrix(place(f"modelopt {name}"), preset)
    writers = {"bitsandbytes": _bnb_model, "mlx": _mlx_model, "modelopt": _modelopt_model, "layout": _mlx_model}
    layouts = {f"layout {family}": (changes, None) for family, changes in MLX_LAYOUTS.items()}
    for name, (changes, options) in (MODELS | layouts).items():
        tool, _, family = name.partition(" ")
        model = original(source := scratch / f"{name} original", family, changes)
        model.save_pretrained(source)
        sample_tokenizer().save_pretrained(source)
        logits = writers[tool](model, source, folder := place(name), options)
        if name in MODELS:
            np.save(folder / "logits.npy", np.asarray(logits, np.float32))
    with tarfile.open(RECORDED, "w:xz", preset=9) as archive:
        for path in (path for folder in folders for path in sorted(folder.iterdir())):
            if path.name in ("config.json", "hf_quant_config.json", "model.safetensors") or path.suffix == ".npy":
                entry = tarfile.TarInfo(path.relative_to(scratch).as_posix())
                entry.size = path.stat().st_size
                with path.open("rb") as file:
                    archive.addfile(entry, file)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        _record(Path(temporary))
