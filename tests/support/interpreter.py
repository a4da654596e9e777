"""Changes to Triton's interpreter, which runs the kernels where there is no GPU."""

import dataclasses

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

# It holds these as their bits, and would compute on those as if they were integers.
_AS_BITS = {tl.bfloat16: (torch.bfloat16, np.uint16), tl.float8e4nv: (torch.float8_e4m3fn, np.uint8)}


def hasten():
    """It spends half its time on setting itself up again for each inner call, and on checks that it never reports."""

    def call(function, *args, **options):
        if triton.language.core.is_builtin(triton.language.core.load):
            interpreter._patch_lang(function.fn)
        return function.rewrite()(*args, **options)

    interpreter.InterpretedFunction.__call__ = call
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _widened(handle):
    if handle.dtype.scalar not in _AS_BITS:
        return handle
    floats = torch.from_numpy(np.array(handle.data)).view(_AS_BITS[handle.dtype.scalar][0]).float()
    return interpreter.TensorHandle(floats.numpy(), tl.float32)


def _narrowed(floats, dtype):
    kind, bits = _AS_BITS[dtype]
    rounded = torch.from_numpy(np.array(floats, np.float32)).to(kind)
    return interpreter.TensorHandle(rounded.view(getattr(torch, bits.__name__)).numpy(), dtype)


def add_narrow_floats():
    """Have it compute in bfloat16 and FP8 as a GPU does: in float32, rounded to the nearest."""
    builder = interpreter.InterpreterBuilder
    cast, operate, multiply = builder.cast_impl, builder.binary_op, builder.create_dot

    def cast_impl(self, source, dtype, rounding=None):
        source = _widened(source)
        return _narrowed(source.data, dtype.scalar) if dtype.scalar in _AS_BITS else cast(self, source, dtype)

    def binary_op(self, left, right, operation):
        if left.dtype.scalar not in _AS_BITS:
            return operate(self, left, right, operation)
        result = operate(self, _widened(left), _widened(right), operation)
        return result if result.data.dtype == bool else _narrowed(result.data, left.dtype.scalar)

    builder.cast_impl = builder.create_fp_to_fp = cast_impl
    builder.binary_op = binary_op
    builder.create_dot = lambda self, left, right, *more: multiply(self, _widened(left), _widened(right), *more)
    builder.get_bf16 = lambda self, value: _narrowed([value], tl.bfloat16)
