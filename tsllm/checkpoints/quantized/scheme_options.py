"""What a published checkpoint's quantization_config says about its tensors.

The keys that are not read here say how the weights were calibrated, which matrices were quantized, as their tensors
do too, or how to round activations and the KV cache.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from tsllm.checkpoints.quantization import quantization_section

Options = Mapping[str, Any]

WIDTHS = (2, 4, 8)  # of packed integers: the others straddle words
MLX_WIDTHS = (2, 3, 4, 5, 6, 8)
MODELOPT_FILE = "hf_quant_config.json"
# The others scale each input first (AWQ, SmoothQuant), add a low-rank part, or hold GGUF's blocks.
_MODELOPT_ALGORITHMS = (
    *("fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "w8a16", "mxfp8", "mixed_precision"),
    *("nvfp4", "w4a16_nvfp4", "w4a8_nvfp4_fp8", "mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8"),
)
_COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision", "dense"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_AWQ_BACKENDS = (  # that read the gemm layout
    *("autoawq", "auto", "auto_trainable", "gemm", "gemm_triton", "marlin", "machete", "exllama_v1", "exllama_v2"),
    *("torch_awq", "torch_fused_awq"),
)
# GPTQModel can rotate a model first, and can name a low-rank correction that belongs to its weights.
_GPTQMODEL: dict[str, tuple[Any, ...]] = {"pack_dtype": ("int32",), "rotation": (), "adapter": ({},)}
# For each scheme, the values of its options that can be read. An option that is absent always can.
SCHEMES: dict[str, dict[str, tuple[Any, ...]]] = {
    "gptq": {"bits": WIDTHS, "is_marlin_format": (False,)}
    | dict.fromkeys(("checkpoint_format", "format"), ("gptq", "gptq_v2"))
    | _GPTQMODEL,
    "awq": {"bits": (4,), "w_bit": (4,), "backend": _AWQ_BACKENDS}
    | dict.fromkeys(("version", "format", "checkpoint_format"), ("gemm",))
    | _GPTQMODEL,
    "compressed-tensors": {"format": _COMPRESSED_FORMATS, "transform_config": ({},), "moe_sparsity_config": ({},)},
    "fp8": {"expert_dtype": ("fp8",), "scale_fmt": ("float", "ue8m0")},
    "fbgemm_fp8": {},
    "mxfp4": {},
    "bitsandbytes": {"bnb_4bit_quant_type": ("nf4", "fp4")},
    "modelopt": {"quant_algo": _MODELOPT_ALGORITHMS, "pre_quant_scale": (False,)},
    "mlx": {"mode": ("affine", "mxfp4", "mxfp8", "nvfp4"), "bits": MLX_WIDTHS},
}


def scheme_options(config: Options) -> Any:
    """The section of config.json, with a quant_method also where its tool wrote none, or one of several."""
    own = config.get("quantization")  # mlx's, which may leave the original's quantization_config in place
    options = own if _is_mlx(own) else quantization_section(config)
    if not isinstance(options, dict):
        return options
    method = options.get("quant_method")
    if str(method).startswith("modelopt") or (not method and options.keys() & {"quant_algo", "producer"}):
        inner = options.get("quantization")
        return options | (inner if isinstance(inner, dict) else {}) | {"quant_method": "modelopt"}
    if not method and options.keys() & {"load_in_4bit", "load_in_8bit"}:
        return options | {"quant_method": "bitsandbytes"}
    return options | {"quant_method": "mlx"} if _is_mlx(options) else options


def _is_mlx(options: Any) -> bool:
    """Old GPTQ files have the same two keys and no quant_method, but others beside them."""
    if not isinstance(options, dict) or options.keys() & {"desc_act", "sym", "zero_point"}:
        return False
    return options.keys() >= {"group_size", "bits"} and options.get("quant_method") in (None, "mlx")


def unreadable_options(options: Options) -> Iterator[tuple[str, Any]]:
    """Each as its key and value, also where it is for some matrices only."""
    known, groups = SCHEMES[options["quant_method"]], _groups(options)
    for own in (*_gptq_sections(options), *groups, *_layer_sections(options)):
        yield from ((key, own[key]) for key in known if _lowered(own.get(key)) not in (None, *known[key]))
    for group in groups:
        is_packed = (group.get("format") or options.get("format")) == "pack-quantized"
        if is_packed and (bits := (group.get("weights") or {}).get("num_bits")) not in (None, *WIDTHS):
            yield "num_bits", bits
    if options["quant_method"] == "modelopt" and not options.get("quant_algo"):  # only the KV cache is quantized
        yield "quant_algo", None
    if (sparsity := (options.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        yield "sparsity_config", sparsity


def stated_tiles(options: Options) -> list[tuple[int, int]]:
    """The outputs and inputs that share a scale, in each kind of matrix that config.json describes."""
    sections = [*_gptq_sections(options), *(group.get("weights") or {} for group in _groups(options))]
    blocks = [each.get("weight_block_size") or each.get("block_structure") for each in sections]
    sizes = [each.get("group_size") or each.get("q_group_size") for each in sections]  # the last is AutoAWQ's old name
    return [(block[0], block[1]) for block in blocks if isinstance(block, list)] + [(1, size) for size in sizes if size]


def stores_zeros_less_one(options: Options) -> bool:
    """As GPTQ's first format does. In transformers, checkpoint_format wins over format."""
    return bool(_lowered(options.get("checkpoint_format") or options.get("format")) != "gptq_v2")


def may_be_symmetric(options: Options) -> bool:
    """Whether any of a GPTQ checkpoint's matrices is, as they are by default."""
    return bool(options.get("sym", True)) or any(own.get("sym") for own in _gptq_sections(options))


def is_symmetric(options: Options, bits: int) -> bool | None:
    """Of compressed-tensors' matrices with so many bits; None if they differ, or if it does not say."""
    stated = {bool(weights.get("symmetric", True)) for weights in _weights(options, bits)}
    return stated.pop() if len(stated) == 1 else None


def is_in_activation_order(options: Options, bits: int) -> bool:
    """Whether all matrices with so many bits have their groups scattered, so that each must list them."""
    if options["quant_method"] == "gptq":
        return not options.get("static_groups") and all(
            own.get("desc_act", options.get("desc_act")) for own in _gptq_sections(options)
        )
    orders = [_lowered(weights.get("actorder")) for weights in _weights(options, bits)]
    return bool(orders) and all(order in (True, "group", "dynamic") for order in orders)


def _gptq_sections(options: Options) -> list[Options]:
    """The options, and GPTQModel's changes to them for some matrices."""
    return [options, *filter(None, (options.get("dynamic") or {}).values())]


def _layer_sections(options: Options) -> list[Options]:
    """mlx's and ModelOpt's options for single matrices."""
    listed = options if options["quant_method"] == "mlx" else options.get("quantized_layers") or {}
    return [own for own in listed.values() if isinstance(own, dict)]


def _groups(options: Options) -> list[Options]:
    """compressed-tensors has options for each kind of matrix."""
    return list((options.get("config_groups") or {}).values())


def _weights(options: Options, bits: int) -> list[Options]:
    stated = (group.get("weights") for group in _groups(options))
    return [weights for weights in stated if weights and weights.get("num_bits", 8) == bits]


def _lowered(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value
