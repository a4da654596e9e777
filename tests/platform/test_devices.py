import os

import pytest

from tsllm.errors import SettingsError
from tsllm.loading.memory import GPU_OTHER_BYTES, gpu_budget, plan_gpu_memory
from tsllm.platform import devices
from tsllm.platform.devices import DeviceError, Gpu, find_gpu
from tsllm.runners.base import Footprint
from tsllm.scheduling.cache_specs import FULL, CacheSpec
from tsllm.settings import Settings

GIB = 1 << 30
GPU_DEVICE = Gpu(0, "GPU", 50 * GIB, 80 * GIB, False)


def test_a_probe_that_hangs_names_mps(monkeypatch):
    monkeypatch.setattr(devices, "_PROBE", "import time; time.sleep(60)")
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", "/run/pipes")
    with pytest.raises(DeviceError, match=f"user id is {os.getuid()}, and the MPS pipe folder is /run/pipes"):
        find_gpu("cuda", deadline=0.2)


def test_the_card_is_the_settings_or_else_the_assigned_one(monkeypatch):
    monkeypatch.setattr(devices, "has_driver", lambda: True)
    monkeypatch.setattr(devices, "_probe", lambda index, deadline: {"gpu": [index, "GPU", 1, 2, True]})
    cases = {
        ("auto", 3): 3,
        ("cuda", 3): 3,
        ("cuda:1", 3): 1,
        ("cuda", None): 0,
        ("auto", None): None,
        ("cpu", 3): None,
    }
    assert {case: (gpu := find_gpu(*case)) and gpu.index for case in cases} == cases


def test_a_card_that_torch_does_not_see(monkeypatch, caplog):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(devices, "has_driver", lambda: True)
    assert find_gpu("auto") is None
    assert "sees 0 GPUs" in caplog.text
    with pytest.raises(SettingsError, match="sees 0 GPUs"):
        find_gpu("cuda:1")


def test_the_dtype_is_one_that_the_card_supports():
    modern = Gpu(0, "GPU", 1, 1, True)
    assert [modern.dtype("auto", stored) for stored in ("float16", "float32")] == ["float16", "bfloat16"]
    assert GPU_DEVICE.dtype("auto", "bfloat16") == "float16"
    with pytest.raises(SettingsError, match="does not support"):
        GPU_DEVICE.dtype("bfloat16", None)


def test_the_cache_takes_what_is_left_of_the_fraction():
    half = Settings.parse({"gpu_memory_utilization": "0.5"})
    plan = plan_gpu_memory(
        Footprint(16 * GIB, 2 * GIB, (CacheSpec(FULL, 2 << 20),), 16, 8192),
        half,
        gpu_budget(GPU_DEVICE, half, 16 * GIB),
    )
    assert plan.num_blocks * (2 << 20) == 22 * GIB - GPU_OTHER_BYTES
    with pytest.raises(SettingsError, match=r"only 50.0 GiB is free"):
        gpu_budget(GPU_DEVICE, Settings(), GIB)
    with pytest.raises(SettingsError, match="before any KV cache"):
        gpu_budget(GPU_DEVICE, half, 39 * GIB)
