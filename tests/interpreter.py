"""Teach Triton's interpreter bfloat16, which it holds as raw 16-bit integers and would compute on as such."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter


def _as_float32(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    values = torch.from_numpy(np.array(handle.data).view(np.int16)).view(torch.bfloat16)
    return interpreter.TensorHandle(values.float().numpy(), tl.float32)


def _as_bfloat16(values):
    bits = torch.from_numpy(np.array(values, dtype=np.float32)).bfloat16().view(torch.int16)
    return interpreter.TensorHandle(bits.numpy().view(np.uint16), tl.bfloat16)


def install():
    """The kernels only cast and multiply matrices in bfloat16. Any other arithmetic in it fails the test."""
    builder = interpreter.InterpreterBuilder
    cast, dot, arithmetic = builder.cast_impl, builder.create_dot, builder.binary_op
    patch_tensor = interpreter._patch_lang_tensor

    def cast_through_float32(self, source, dtype):
        source = _as_float32(source)
        return _as_bfloat16(source.data) if dtype.scalar == tl.bfloat16 else cast(self, source, dtype)

    def checked_arithmetic(self, x, y, op):
        assert x.dtype.scalar not in (tl.bfloat16, tl.float16), "arithmetic must be in float32 at least"
        return arithmetic(self, x, y, op)

    def with_loop_bounds(tensor, scope):
        # Triton 3.6 converts a one-element array with int(), which NumPy 2.4 refuses.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    builder.cast_impl, builder.binary_op = cast_through_float32, checked_arithmetic
    builder.create_dot = lambda self, x, y, *rest: dot(self, _as_float32(x), _as_float32(y), *rest)
    interpreter._patch_lang_tensor = with_loop_bounds
