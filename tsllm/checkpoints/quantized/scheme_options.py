"""What a published checkpoint's quantization_config says about its tensors.

The keys that are not read here say how the weights were calibrated, which matrices were quantized, as their tensors
do too, or how to round activations and the KV cache.
"""

from collections.abc import Iterator, Mapping
from typing import Any

Options = Mapping[str, Any]

WIDTHS = (2, 4, 8)  # of packed integers: the others straddle words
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
}


def unreadable_options(options: Options) -> Iterator[tuple[str, Any]]:
    """Each as its key and value, also where it is for some matrices only."""
    known, groups = SCHEMES[options["quant_method"]], _groups(options)
    for own in (*_gptq_sections(options), *groups):
        yield from ((key, own[key]) for key in known if _lowered(own.get(key)) not in (None, *known[key]))
    for group in groups:
        is_packed = (group.get("format") or options.get("format")) == "pack-quantized"
        if is_packed and (bits := (group.get("weights") or {}).get("num_bits")) not in (None, *WIDTHS):
            yield "num_bits", bits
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


def _groups(options: Options) -> list[Options]:
    """compressed-tensors has options for each kind of matrix."""
    return list((options.get("config_groups") or {}).values())


def _weights(options: Options, bits: int) -> list[Options]:
    stated = (group.get("weights") for group in _groups(options))
    return [weights for weights in stated if weights and weights.get("num_bits", 8) == bits]


def _lowered(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value
