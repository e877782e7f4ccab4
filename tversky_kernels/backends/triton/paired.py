"""pulled[i, k] = grad[i]·slope(own[i, k], other[i, k]): the backward sum where each row meets just one other."""

import triton
import triton.language as tl
from torch import Tensor

from tversky_kernels.backends.base import Scalars, accumulator
from tversky_kernels.backends.triton.blocks import Pointer, Several, Size, f, load_scalars, span, widen
from tversky_kernels.backends.triton.launch import launch, tiles

ELEMENTS = 1024  # for each program


@triton.jit
def paired_pull_kernel(
    out: Pointer,
    grad: Pointer,
    own: Pointer,
    other: Pointer,
    scalars: Several,
    size: Size,
    width: Size,
    KIND: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    index = span(tl.program_id(0), ELEMENTS)
    inside = index < size
    g, b = widen(tl.load(grad + index // width, inside, 0.0)), widen(tl.load(other + index, inside, 0.0))
    if KIND >= f.LEAST:
        value = f.feature_term_backward(g, widen(tl.load(own + index, inside, 0.0)), b, KIND)
    else:
        theta, alpha, beta = load_scalars(scalars, b.dtype)
        value = g * f.operand(b, KIND, theta, alpha, beta)
    tl.store(out + index, value, inside)


def pull(grad: Tensor, own: Tensor, other: Tensor, kind: int, scalars: Scalars) -> Tensor:
    out = own.new_empty(own.shape, dtype=accumulator(own.dtype))
    arguments = out, grad, own, other, scalars, own.numel(), own.shape[-1]
    launch(paired_pull_kernel, tiles((own.numel(), ELEMENTS)), *arguments, KIND=kind, ELEMENTS=ELEMENTS)
    return out
