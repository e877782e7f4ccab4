"""The machine's ceilings, measured in the run that uses them."""

from functools import cache

import torch

from bench.race import DEVICE, Work, seconds

SIDE = 8192 if DEVICE == "cuda" else 1536


def _best(call) -> float:
    return min(seconds(call) for _ in range(12))


@cache
def multiply_adds_a_second(dtype: torch.dtype) -> float:
    """The faster of PyTorch's matrix libraries on a large square product."""
    x = torch.randn(SIDE, SIDE, device=DEVICE).to(dtype)
    products = [lambda: x @ x.T]
    if DEVICE == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available():
        products.append(lambda: torch.ops.mkldnn._linear_pointwise(x, x, None, "none", [], ""))
    return SIDE**3 / min(map(_best, products))


@cache
def bytes_a_second() -> float:
    x = torch.ones(1 << 27, device=DEVICE)
    y = torch.empty_like(x)
    return max(x.nbytes / _best(x.sum), 2 * x.nbytes / _best(lambda: y.copy_(x)))


def ceilings() -> dict[str, float]:
    slow = DEVICE == "cpu" and torch.backends.cpu.get_cpu_capability() != "AVX512"  # there bfloat16 is emulated
    dtypes = [torch.float32] if slow else [torch.float32, torch.bfloat16]
    rates = {f"{str(dtype)[6:]} multiply-adds": multiply_adds_a_second(dtype) for dtype in dtypes}
    return rates | {"bytes": bytes_a_second()}


def least_seconds(work: Work) -> float:
    """A per-feature term takes two instructions. A CPU has pipes to do both in a multiply-add's time; a GPU has not."""
    terms = work.elements * (2 if DEVICE == "cuda" else 1) / multiply_adds_a_second(torch.float32)
    return max(work.products / multiply_adds_a_second(work.dtype) + terms, work.traffic / bytes_a_second())
