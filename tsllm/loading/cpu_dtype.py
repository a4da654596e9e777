"""What the setting dtype means on a CPU."""

from tsllm.native.abi import library
from tsllm.native.runtime import instruction_sets
from tsllm.settings import Settings


def multiplies_in_bfloat16(settings: Settings) -> bool | None:
    """None leaves it to the checkpoint: `auto` follows a bfloat16 one, where the kernels have such products."""
    if settings.dtype != "auto" or settings.runner == "reference":
        return settings.dtype == "bfloat16"
    names = instruction_sets()
    index = names.index(settings.instruction_set) if settings.instruction_set in names else 0
    return None if library().tsllm_has_bfloat16_products(index) else False
