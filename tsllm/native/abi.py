"""csrc/tsllm.h in ctypes, which releases the GIL for every call."""

import ctypes
import functools
import platform
import struct
import weakref
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_void_p
from pathlib import Path
from typing import Any

import tsllm
from tsllm.errors import TsllmError

ABI_VERSION = 8
KV_BLOCK = 16
PANEL = 32  # rows of logits are padded to this
LIBRARY = "native/libtsllm.so"  # within the package

FORMATS = {"float32": 0, "float16": 1, "bfloat16": 2, "int8": 3, "int4": 4}
FORMATS |= {"int4_offset": 5, "bfloat16_dot": 6, "int8_rotated": 7, "int16": 8}
FORMATS |= {"int5": 9, "int5_offset": 10, "int6": 11}
_KV_ITEM_BYTES = {"float32": 4, "float16": 2, "int16": 2, "int8": 1}

# tsllm_sample_row. Packing bytes is several times faster than filling a ctypes structure.
SAMPLE_ROW = struct.Struct("PPQ3i6fi")
ATTEND_CALL = struct.Struct("PqqPqqPqqPP2i2f")  # tsllm_attend_call


class NativeError(TsllmError):
    """The native library is unusable, or refused a call."""


class ModelConfig(ctypes.Structure):
    _fields_ = (
        ("ropes", c_void_p),
        *((name, c_int32) for name in ("num_ropes", "hidden", "vocab", "max_rows", "state_slots", "outputs")),
        ("refines_ends", c_int32),
    )


class PackedWeightsConfig(ctypes.Structure):
    _fields_ = (*((name, c_int32) for name in ("format", "count", "outputs", "inputs", "group")), ("levels", c_char_p))


class NativeAdapter(ctypes.Structure):
    _fields_ = (*((name, c_void_p) for name in ("down", "up", "scales")), ("format", c_int32), ("rank", c_int32))


class CacheConfig(ctypes.Structure):
    _fields_ = tuple((name, c_int32) for name in ("layers", "heads", "kv_heads", "head_dim", "format", "blocks"))


class RegionFields(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("item_bytes", c_int64), ("items", c_int64))


class StepFields(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("spans", "tokens", "tables", "stores", "logits")),
        *((name, c_int32) for name in ("num_spans", "num_tokens", "num_table_entries", "num_stores", "max_logit_rows")),
        ("embedding_parts", c_int32),
        ("details", c_void_p),
    )


_STATUS = c_int32
_FUNCTIONS: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "last_error": (c_char_p,),
    "instruction_set": (c_char_p, c_int32),
    "has_bfloat16_products": (c_int32, c_int32),
    "runtime_new": (c_void_p, c_char_p, c_int32),
    "runtime_free": (None, c_void_p),
    "place_threads": (c_int32, c_void_p, c_void_p, c_void_p, c_int32, c_int32),
    "limit_threads": (None, c_void_p, c_int32),
    "scratch_bytes": (c_int64, c_void_p),
    "count_tasks": (None, c_void_p, c_void_p, c_int32),
    "self_check": (_STATUS, c_void_p, c_int32, c_int32),
    "read_bandwidth": (c_double, c_void_p, c_int64),
    "quantize": (_STATUS, c_void_p, c_void_p, *[c_int32] * 5, c_void_p, c_void_p),
    "round_block": (_STATUS, *[c_void_p] * 5, c_int32, c_int32, *[c_void_p] * 3),
    "model_new": (c_void_p, c_void_p, POINTER(ModelConfig)),
    "model_free": (None, c_void_p),
    "model_add": (_STATUS, c_void_p, c_int32, c_void_p),
    "model_state_region": (POINTER(RegionFields), c_void_p, c_int32),
    "forward": (_STATUS, c_void_p, POINTER(StepFields)),
    "run_blocks": (_STATUS, c_void_p, POINTER(StepFields), c_int32, c_int32, c_void_p),
    "read_stream": (_STATUS, c_void_p, c_int32, c_int32, c_void_p),
    "sample": (_STATUS, c_void_p, c_void_p, c_int32, c_int32),
    "packed_new": (c_void_p, c_void_p, POINTER(PackedWeightsConfig)),
    "packed_free": (None, c_void_p),
    "packed_set_rows": (_STATUS, c_void_p, c_int64, c_int32, c_void_p, c_void_p),
    "packed_set_bias": (_STATUS, c_void_p, c_void_p, c_int64),
    "packed_set_adapter": (_STATUS, c_void_p, c_int32, POINTER(NativeAdapter)),
    "packed_read_rows": (_STATUS, c_void_p, c_void_p, c_int32, c_void_p),
    "packed_multiply": (_STATUS, c_void_p, c_int32, c_int32, c_void_p, c_int32, c_void_p, c_void_p),
    "activate": (_STATUS, c_void_p, c_void_p, c_void_p, c_int64),
    "cache_new": (c_void_p, c_void_p, POINTER(CacheConfig)),
    "cache_view": (c_void_p, c_void_p, c_int32),
    "cache_free": (None, c_void_p),
    "cache_region": (POINTER(RegionFields), c_void_p),
    "attend": (_STATUS, c_void_p, POINTER(StepFields), c_char_p),
}


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def kv_block_bytes(layers: int, kv_heads: int, head_dim: int, kv_format: str) -> int:
    """The size of a KV block, padded as in csrc/model/kv_cache.cpp."""
    row = round_up(head_dim, 16) * _KV_ITEM_BYTES[kv_format] + 4 * kv_format.startswith("int")
    return (layers * kv_heads | 1) * 2 * KV_BLOCK * row


def library_path() -> Path:
    # An editable install keeps what it compiled in a second folder of the package.
    for folder in tsllm.__path__:
        if (path := Path(folder, LIBRARY)).is_file():
            return path
    raise NativeError("tsllm's native library has not been compiled. Run `make setup`, or install tsllm with pip.")


@functools.cache
def library() -> ctypes.CDLL:
    path = library_path()
    try:
        lib = ctypes.CDLL(str(path))
    except OSError as error:
        raise NativeError(
            f"The native library does not load on this {platform.system()} {platform.machine()} host: {error}. "
            "Build the archive on a host of the same architecture, with a C library that is no newer."
        ) from None
    if (version := lib.tsllm_abi_version()) != ABI_VERSION:
        raise NativeError(f"{path} has ABI version {version}, not {ABI_VERSION}. Install tsllm again.")
    for name, (result, *arguments) in _FUNCTIONS.items():
        function = getattr(lib, f"tsllm_{name}")
        function.restype, function.argtypes = result, arguments
    return lib


def last_error() -> NativeError:
    return NativeError(library().tsllm_last_error().decode())


def check(status: int) -> None:
    if status != 0:
        raise last_error()


def owned(owner: object, handle: int | None, free: Callable[[int], None]) -> int:
    """A handle that the core has just made, which is freed with its owner."""
    if handle is None:
        raise last_error()
    weakref.finalize(owner, free, handle).atexit = False  # at exit, a daemon thread may still be inside a step
    return handle
