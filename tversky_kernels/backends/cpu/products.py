"""The fastest matrix product on this processor: our own panels, oneDNN, or `torch.mm`.

`torch.mm` sends float32 to a BLAS that runs at half speed on some processors. oneDNN, which PyTorch also ships, does
not, but it takes no transposed left operand and cannot add to a result. bfloat16 goes there by itself.
"""

from functools import cache

import torch
from torch import Tensor

from tversky_kernels.backends.cpu.buffers import empty
from tversky_kernels.backends.cpu.panels import make_pair_sums, make_pull
from tversky_kernels.backends.cpu.settings import PRODUCT, PROJECTION, UNUSED
from tversky_kernels.backends.cpu.simd.kernel import Kernel
from tversky_kernels.backends.cpu.simd.openmp import threads_for, with_whole_team
from tversky_kernels.backends.cpu.simd.tiles import HAS_AVX2
from tversky_kernels.core.formulas import RAW
from tversky_kernels.core.torch_private import has_avx512_bfloat16, onednn_linear
from tversky_kernels.core.values import accumulator, batch_of

ONEDNN_WORK = 1 << 20  # multiply-adds
# Panels come within a tenth of oneDNN while a block of x's rows stays in the second cache, and y in the third.
# That wins for a small product, by their lower fixed cost, and for a large result, which goes to huge pages.
SHALLOW, CACHED, LARGE_RESULT = 1024, 1 << 20, 1 << 23  # elements
SMALL = 1 << 25  # multiply-adds
NARROWEST = 16  # rows of x and of y

_pair_sums, _pull = Kernel(make_pair_sums(PRODUCT)), Kernel(make_pull(PRODUCT))
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
_HAS_ONEDNN &= onednn_linear is not None


@cache
def has_bfloat16() -> bool:
    return _HAS_ONEDNN and torch.backends.cpu.get_cpu_capability() == "AVX512" and has_avx512_bfloat16()


def suits_panels(x: Tensor, y: Tensor) -> bool:
    if not (HAS_AVX2 and x.dtype == y.dtype == torch.float32 and min(x.shape[-2], y.shape[-2]) >= NARROWEST):
        return False
    if x.is_contiguous():
        (n, depth), m = x.shape[-2:], y.shape[-2]
        return depth <= SHALLOW and m * depth <= CACHED and (n * m * depth <= SMALL or n * m >= LARGE_RESULT)
    return x.mT.is_contiguous() and y.mT.is_contiguous()


def on_panels(out: Tensor, x: Tensor, y: Tensor, add: bool = False) -> Tensor:
    threads, transposed = threads_for(x.numel() * y.shape[-2] // 16), not x.is_contiguous()
    if add or transposed or not y.is_contiguous():
        _pull(threads, batch_of(x), out, int(add), x.mT if transposed else x, int(transposed), y.mT, y.mT, RAW, UNUSED)
    else:
        _pair_sums(threads, batch_of(x), out, x, y, PROJECTION, UNUSED)
    return out


def product(x: Tensor, y: Tensor) -> Tensor:
    """x·yᵀ, in the accumulator's dtype unless the library multiplies bfloat16 faster."""
    work, shape = x.shape[-2] * x.shape[-1] * y.shape[-2], (*x.shape[:-1], y.shape[-2])
    if x.dtype != torch.bfloat16 or not has_bfloat16() or work * batch_of(x) < ONEDNN_WORK:
        x, y = x.to(accumulator(x.dtype)), y.to(accumulator(x.dtype))
    if suits_panels(x, y):
        return on_panels(empty(shape, x.dtype), x, y)
    faster = x.dtype == torch.float32 and _HAS_ONEDNN and torch.backends.mkldnn.enabled
    if not faster or work < ONEDNN_WORK * (8 if x.dim() == 3 else 1):
        return with_whole_team(lambda: torch.matmul(x, y.mT, out=empty(shape, x.dtype)))
    if x.dim() == 3:
        return torch.stack(list(map(product, x, y)))
    dense = y if y.is_contiguous() or y.T.is_contiguous() else y.contiguous()
    return with_whole_team(lambda: onednn_linear(x.contiguous(), dense, None, "none", [], ""))
