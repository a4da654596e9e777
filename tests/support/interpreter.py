"""Changes to Triton's interpreter, which runs the kernels where there is no GPU."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

# It holds these as their bits, and would compute on those as if they were integers.
_AS_BITS = {tl.bfloat16: (torch.bfloat16, np.uint16), tl.float8e4nv: (torch.float8_e4m3fn, np.uint8)}


def hasten():
    """Most of its time goes to setting itself up again, and to checks that it never reports. No result changes."""
    patch, patched, kept = interpreter._patch_lang, set(), SimpleNamespace(restore=lambda: None)

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return kept

    interpreter._patch_lang = patch_once
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    _remember_types()


def _remember_types():
    """It describes the same few types again for every value. Triton's own code still describes each, but once."""
    semantic = type(interpreter.interpreter_semantic)
    make_type, make_tensor, broadcast = tl.block_type.__init__, tl.tensor.__init__, semantic.broadcast_impl_value
    types, tensors, shapes = {}, {}, {}

    def block_type(self, element, shape):
        key = element.name, *[getattr(size, "value", size) for size in shape]
        if key not in types:
            make_type(self, element, shape)
            types[key] = vars(self)
        self.__dict__ = types[key]

    def tensor(self, handle, dtype):
        if dtype.name not in tensors:
            make_tensor(self, None, dtype)
            tensors[dtype.name] = vars(self) | {"shape": shapes.setdefault(str(self.shape), self.shape)}
        self.__dict__.update(tensors[dtype.name], handle=handle)

    def broadcast_if_needed(self, left, right):
        return (left, right) if left.shape is right.shape else broadcast(self, left, right)

    def by_names(function):
        results = {}

        def remembered(*dtypes):
            if (key := (dtypes[0].name, dtypes[-1].name)) not in results:
                results[key] = function(*dtypes)
            return results[key]

        return remembered

    tl.block_type.__init__, tl.tensor.__init__, semantic.broadcast_impl_value = block_type, tensor, broadcast_if_needed
    tl.block_type.with_element_ty = by_names(tl.block_type.with_element_ty)
    tl.block_type.to_ir = lambda self, builder: self  # the interpreter's types are the language's own
    interpreter._get_np_dtype = by_names(interpreter._get_np_dtype)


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
