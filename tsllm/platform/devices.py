"""Which device to use, found without touching CUDA in this process."""

import json
import logging
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tsllm.errors import SettingsError, TsllmError
from tsllm.utils.fallbacks import fall_back

logger = logging.getLogger(__name__)

PROBE_SECONDS = 60
_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, AMD, and either under WSL
_PROBE = """
import json, sys, torch
index = int(sys.argv[1])
found = {"count": torch.cuda.device_count(), "torch": torch.__version__}
if index < found["count"]:
    torch.cuda.set_device(index)
    torch.ones(1, device="cuda").sum().item()
    free, total = torch.cuda.mem_get_info()
    bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    properties = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        fp8 = {"gfx942": "float8_e4m3fnuz", "gfx950": "float8_e4m3fn"}.get(properties.gcnArchName.partition(":")[0])
    else:
        fp8 = "float8_e4m3fn" if (properties.major, properties.minor) >= (8, 9) else None
    found["gpu"] = [index, torch.cuda.get_device_name(), free, total, bfloat16, found["count"], fp8]
print(json.dumps(found))
"""


class DeviceError(TsllmError):
    """A GPU is there, and does not work."""


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    free_bytes: int
    total_bytes: int
    has_bfloat16: bool
    count: int = 1  # of the GPUs that this process sees
    fp8: str | None = None  # torch's name for the 8-bit floats that it multiplies

    def dtype(self, wanted: str, stored: str | None) -> str:
        """The dtype to run in. "auto" is the checkpoint's own where it has sixteen bits and the GPU supports them."""
        if wanted == "bfloat16" and not self.has_bfloat16:
            raise SettingsError(f"dtype is bfloat16, which the {self.name} does not support. Use float16 or float32.")
        if wanted != "auto":
            return wanted
        return "bfloat16" if self.has_bfloat16 and stored != "float16" else "float16"


def has_driver() -> bool:
    return any(Path(driver).exists() for driver in _DRIVERS)


def find_gpu(device: str, assigned: int | None = 0, *, deadline: float = PROBE_SECONDS) -> Gpu | None:
    """`device` is the setting. `assigned` is the GPU for it to mean by "auto", or None for the CPU."""
    if device == "cpu" or (device == "auto" and (assigned is None or not has_driver())):
        return None
    index = int(device.partition(":")[2] or assigned or 0)
    found = _probe(index, deadline)
    if "gpu" in found:
        return Gpu(*found["gpu"])
    seen = f"torch {found['torch']} sees {found['count']} GPUs"
    if device != "auto":
        raise SettingsError(f"device is cuda:{index}, but {seen}. Check CUDA_VISIBLE_DEVICES and torch's build.")
    fall_back(logger, f"Falling back to the CPU: this host has a GPU driver, but {seen}.")
    return None


def _probe(index: int, deadline: float) -> dict[str, Any]:
    """Probe the GPU in a child, because a stuck MPS server blocks the first CUDA call for ever."""
    child = subprocess.Popen(
        [sys.executable, "-c", _PROBE, str(index)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    try:
        output, errors = child.communicate(timeout=deadline)
    except subprocess.TimeoutExpired:
        child.kill()  # and no waiting, since a process inside the driver may not die
        raise DeviceError(f"CUDA did not answer within {deadline:g} s. {_mps_advice()}") from None
    if child.returncode:
        lines = errors.strip().splitlines() or [f"exit status {child.returncode}"]
        reason = next((line for line in reversed(lines) if "Error" in line), lines[-1])
        raise DeviceError(f"CUDA failed on GPU {index}: {reason[:300]}. {_mps_advice()}")
    return dict(json.loads(output.splitlines()[-1]))


def mps_folder() -> str:
    return os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")


def _mps_advice() -> str:
    return (
        f"An MPS server that is stuck, or serves another user, does that. Our user id is {os.getuid()}, and the MPS "
        f"pipe folder is {mps_folder()}. Restart MPS, point CUDA_MPS_PIPE_DIRECTORY elsewhere to do without it, "
        "or set device=cpu."
    )
