"""The formats of a native tower's products and of its keys and values, from the setting mm_encoder_dtype."""

import platform

from tsllm.native.abi import library
from tsllm.native.runtime import instruction_sets
from tsllm.settings import Settings


def choose_formats(settings: Settings, *, may_round: bool) -> tuple[str, str]:
    """`may_round` says that the decoder's products are coarser than float32's.

    The tower then takes 16 bits. In 8, about one of SmolVLM's tokens in a hundred has a cosine under 0.999.
    """
    dtype = settings.mm_encoder_dtype
    if dtype == "float32" or (dtype == "auto" and not may_round):
        return "float32", "float32"
    if dtype == "auto":  # Arm has no quick product of 16-bit integers
        names = instruction_sets()
        index = names.index(settings.instruction_set) if settings.instruction_set in names else 0
        suits_integers = names[index].startswith("avx") and not library().tsllm_has_bfloat16_products(index)
        dtype = "int16" if suits_integers else "bfloat16"
    return dtype, "int16" if platform.machine() == "x86_64" else "float16"
