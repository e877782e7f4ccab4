"""Products that fuse nothing, on the device's matrix library."""

from functools import cache, partial

import torch
from torch import Tensor

from tversky_kernels.backends.cpu.simd.openmp import with_whole_team
from tversky_kernels.core.values import accumulator


@cache
def has_wide_results(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether 16-bit operands can give a float32 result. Only cuBLAS offers that; meta tensors stand in for its own."""
    if device.type != "cuda" or dtype.itemsize != 2:
        return device.type == "meta" and dtype.itemsize == 2
    return torch.cuda.get_device_capability(device) >= ((8, 0) if dtype == torch.bfloat16 else (7, 0))


def product_into(out: Tensor, x: Tensor, y: Tensor, scale: float = 1.0, add: bool = False) -> Tensor:
    """out = scale·x·yᵀ, or with `add`, out + that. The rows of all three may be padded."""
    wide, product = accumulator(x.dtype), torch.addmm if x.dim() == 2 else torch.baddbmm
    if x.dtype == y.dtype == out.dtype and (scale == 1 or x.dtype != torch.float16):
        call = partial(product, out, x, y.mT, beta=int(add), alpha=scale, out=out)
        return with_whole_team(call) if out.is_cpu else call()
    if out.dtype != wide:  # a float16 sum could overflow before it is scaled
        return out.copy_(product_into(out.to(wide) if add else torch.empty_like(out, dtype=wide), x, y, scale, add))
    if x.dtype == y.dtype and has_wide_results(x.dtype, x.device):
        return product(out, x, y.mT, out_dtype=wide, beta=int(add), alpha=scale, out=out)
    return product_into(out, x.to(wide), y.to(wide), scale, add)
