"""The fastest matrix product that PyTorch has on this processor.

`torch.mm` sends float32 to a BLAS that runs at half speed on some processors. oneDNN, which PyTorch also ships,
does not, but it wants a contiguous left operand and has a higher fixed cost. bfloat16 goes there by itself.
"""

from functools import cache

import torch
from torch import Tensor

from tversky_kernels.backends.cpu import elementwise
from tversky_kernels.backends.cpu.buffers import empty
from tversky_kernels.backends.cpu.simd.kernel import Kernel
from tversky_kernels.backends.cpu.simd.openmp import threads_for, with_whole_team
from tversky_kernels.core.torch_private import has_avx512_bfloat16, onednn_linear

ONEDNN_WORK = 1 << 20  # multiply-adds
TRANSPOSED_ELEMENTS = 1 << 21  # the left operand is transposed in slabs of this size, which stay in cache

_transpose = Kernel(elementwise.transpose)
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
_HAS_ONEDNN &= onednn_linear is not None


@cache
def has_bfloat16() -> bool:
    return _HAS_ONEDNN and has_avx512_bfloat16()


def product(x: Tensor, y: Tensor) -> Tensor:
    """x·yᵀ, for operands of one dtype."""
    return with_whole_team(lambda: _product(x, y))


def _product(x: Tensor, y: Tensor) -> Tensor:
    work = x.shape[-2] * x.shape[-1] * y.shape[-2]
    faster = x.dtype == torch.float32 and _HAS_ONEDNN and torch.backends.mkldnn.enabled
    if not faster or work < ONEDNN_WORK * (8 if x.dim() == 3 else 1):
        return torch.matmul(x, y.mT, out=empty((*x.shape[:-1], y.shape[-2]), x.dtype))
    if x.dim() == 3:
        return torch.stack(list(map(_product, x, y)))
    if min(x.shape) < 16 or x.is_contiguous() or not x.T.is_contiguous():
        return _linear(x.contiguous(), y)
    slabs = -(-x.shape[1] // max(1024, TRANSPOSED_ELEMENTS // len(x)))
    if slabs == 1:
        return _linear(_transposed(x.T), y)
    parts = map(_linear, map(_transposed, x.T.tensor_split(slabs)), y.tensor_split(slabs, 1))
    total = next(parts)
    for part in parts:
        total += part
    return total


def _linear(x: Tensor, y: Tensor) -> Tensor:
    dense = y if y.is_contiguous() or y.T.is_contiguous() else y.contiguous()
    return onednn_linear(x, dense, None, "none", [], "")


def _transposed(x: Tensor) -> Tensor:
    out = empty((x.shape[1], x.shape[0]), x.dtype)
    _transpose(threads_for(x.numel()), out, x)
    return out
