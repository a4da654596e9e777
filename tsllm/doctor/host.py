"""Java, ports, disk, memory and the GPU."""

import os
import re
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from tsllm.archive.ordinary import AnyArchive
from tsllm.errors import SettingsError
from tsllm.loading.memory import gpu_budget
from tsllm.platform.devices import DeviceError, Gpu, find_gpu, has_driver, mps_folder
from tsllm.runners.base import Footprint
from tsllm.settings import Settings
from tsllm.torchserve.java import INSTALL, java_fault
from tsllm.torchserve.locales import encoding_of, locale_for, unreadable
from tsllm.torchserve.process import torchserve_home
from tsllm.utils.findings import Finding
from tsllm.utils.sizes import format_size

_PROBE_SECONDS = 8


def check_java() -> Iterator[Finding]:
    fault = java_fault()
    yield Finding("java", "error", fault, INSTALL) if fault else Finding("java", "ok", "Java 17 or later is installed.")


def check_ports(addresses: Mapping[str, tuple[str, int]]) -> Iterator[Finding]:
    """Check addresses, given by the name of the key or the flag that sets each."""
    problems = []
    fix = "Stop the program that uses it, or choose another port with --port or --ts-config."
    for name, (host, port) in addresses.items():
        if (first := next(other for other in addresses if addresses[other][1] == port)) != name:
            problems.append(Finding("ports", "error", f"{first} and {name} are both port {port}.", "Change one."))
            continue
        try:
            socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
        except (OSError, OverflowError, TypeError) as error:
            reason = getattr(error, "strerror", None) or error
            problems.append(Finding("ports", "error", f"Cannot listen on {host}:{port} ({name}): {reason}.", fix))
    ports = ", ".join(str(port) for _, port in addresses.values())
    yield from problems or [Finding("ports", "ok", f"Ports {ports} are free.")]


def check_disk(archive: AnyArchive) -> Iterator[Finding]:
    folder = os.environ.get("TEMP") or tempfile.gettempdir()
    if not archive.files.zipped:
        yield Finding("disk", "ok", "A folder needs no unpacking.")
    elif not Path(folder).is_dir():
        yield Finding("disk", "error", f"TEMP is {folder}, which is not a folder.", "Make it, or unset TEMP.")
    else:
        size, free = sum(archive.files.sizes.values()), shutil.disk_usage(folder).free
        message = f"Unpacking takes {format_size(size)}, and {folder} has {format_size(free)} free."
        fix = "Set TMPDIR and TEMP to a larger disk, or build with --format dir."
        yield Finding("disk", "ok", message) if size <= free else Finding("disk", "error", message, fix)


def check_paths(*, is_stock: bool) -> Iterator[Finding]:
    """Whether Java can open the folders that it needs. Only `tsllm serve` gives it a locale that works."""
    paths = [Path(tempfile.gettempdir()).resolve(), Path(sys.executable), torchserve_home()]
    locale_for(paths)
    if is_stock and (path := unreadable([Path.cwd(), os.environ.get("TEMP", ""), *paths[1:]], encoding_of())):
        message = f"Stock torchserve cannot open {path}, since Java gets {encoding_of().upper()} from this locale."
        yield Finding("paths", "warning", message, "Start it with LC_ALL=C.UTF-8, or use `tsllm serve`.")
    else:
        yield Finding("paths", "ok", "Java can open the temporary folder and this installation.")


def probe_gpu(settings: Settings) -> tuple[Gpu | None, list[Finding]]:
    findings = []
    if re.search("GPU-|MIG-", os.environ.get("CUDA_VISIBLE_DEVICES", "")):
        message = "CUDA_VISIBLE_DEVICES has a UUID or a MIG name, on which TorchServe fails to start."
        findings.append(Finding("gpu", "error", message, "List the GPUs by number."))
    try:
        gpu = find_gpu(settings.device, deadline=_PROBE_SECONDS)
        dtype = gpu and gpu.dtype(settings.dtype, None)
    except (DeviceError, SettingsError) as error:
        return None, [*findings, Finding("gpu", "error", str(error), "Mend that, or set device=cpu.")]
    if gpu:
        mps = f"MPS has its pipes in {mps_folder()}" if Path(mps_folder(), "control").exists() else "no MPS"
        memory = f"{format_size(gpu.free_bytes)} of {format_size(gpu.total_bytes)} free"
        findings.append(Finding("gpu", "ok", f"{gpu.name}: {memory}, will run in {dtype}, {mps}."))
    elif has_driver() and settings.device == "auto":
        message = "This host has a GPU driver, but torch sees no GPU, so the CPU will run the model."
        findings.append(Finding("gpu", "warning", message, "Install torch for CUDA or ROCm, or set device=cpu."))
    else:
        findings.append(Finding("gpu", "ok", "The CPU will run the model."))
    return gpu, findings


def check_gpu_memory(gpu: Gpu, size: Footprint, settings: Settings) -> Iterator[Finding]:
    """`settings` are one replica's."""
    try:
        budget = gpu_budget(gpu, settings, size.weight_bytes // settings.tensor_parallel_size)
    except SettingsError as error:
        yield Finding("memory", "error", str(error), "Free the GPU, or change gpu_memory_utilization or the replicas.")
    else:
        yield Finding("memory", "ok", f"The weights fit a worker's {format_size(budget)} of the GPU.")
