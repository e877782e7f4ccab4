"""The calls whose work is counted, in bfloat16, each beside eager plain PyTorch: `python -m bench.counted`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

import tversky_kernels as tk
from bench import plain
from bench.counting import count

MILLION = 1_000_000
SMALL, MID, LARGE, LOSS = (256, 36, 20, 10), (256, 2048, 224, 555), (8192, 768, 1024, 768), (8192, 768, 1024, 50257)
MINIMA = {"intersection": "min", "difference": "subtractmatch"}


class Pair(NamedTuple):
    ours: Callable[[], object]
    plain: Callable[[], object]


def meta(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def training(shape: tuple[int, ...], loss: bool = False, layer: bool = False, **options: str) -> Pair:
    """Forward and backward. A `layer` has straight-through on, which the rival is spared."""
    n, d, k, m = shape
    head = tk.TverskyProjection(d, m, k, device="meta", dtype=torch.bfloat16, **options)
    x, target, upstream = meta(n, d).requires_grad_(), meta(n, dtype=torch.int64), meta() if loss else meta(n, m)
    objects, scalars = (x, head.weight, head.features), (head.theta, head.alpha, head.beta)

    def step(module: object) -> object:
        if layer and module is tk:
            out = head(x, target if loss else None)
        elif loss:
            out = module.cross_entropy(*objects, target, *scalars, scale=k**-0.5)
        else:
            out = module.similarity(*objects, *scalars, **options)
        return torch.autograd.grad(out, (*objects, *scalars), upstream)

    return Pair(partial(step, tk), partial(step, plain))


def prepared(queries: int, d: int, k: int, m: int, ranked: bool) -> Pair:
    a, features, strengths, lacking, scalars = meta(queries, d), meta(k, d), meta(m, k), meta(m, k), [meta(1)] * 3
    targets = tk.Prepared(strengths, features, False)

    def rival() -> object:
        x = plain.activate(a, features)
        if not ranked:
            return plain.kept_scores(x, strengths, lacking, *scalars)
        chunk = 500_000 if queries == 1 else 100_000
        return plain.chunked_topk(lambda j: plain.kept_scores(x, strengths[j], lacking[j], *scalars), m, 10, chunk)

    ours = partial(tk.topk, a, targets, features, 10) if ranked else partial(tk.similarity, a, targets, features)
    return Pair(partial(ours, *scalars), rival)


def binary(queries: int, ranked: bool) -> Pair:
    u, v = (
        tk.binary.Bits(meta(n, 32, dtype=torch.int64), meta(n, dtype=torch.int32), 2048) for n in (queries, MILLION)
    )
    x, y = meta(queries, 2048, dtype=torch.half), meta(MILLION, 2048, dtype=torch.half)
    ours = partial(tk.binary.topk, u, v, 10) if ranked else partial(tk.binary.search, u, v, 0.7)
    return Pair(
        partial(ours, alpha=1, beta=1, model="ratio"), partial(plain.tanimoto, x, y, u.counts, v.counts, ranked)
    )


CASES = {
    f"default, {SMALL}": partial(training, SMALL),
    f"default, {MID}": partial(training, MID),
    f"default, {LARGE}": partial(training, LARGE),
    f"default layer, {LARGE}": partial(training, LARGE, layer=True),
    f"ratio, {LARGE}": partial(training, LARGE, model="ratio"),
    "min + subtractmatch, (128, 256, 512, 256)": partial(training, (128, 256, 512, 256), **MINIMA),
    f"loss, {LOSS}": partial(training, LOSS, loss=True),
    f"loss of a layer, {LOSS}": partial(training, LOSS, loss=True, layer=True),
    "decoding, (1, 768, 1024, 50257)": partial(prepared, 1, 768, 1024, 50257, False),
    "top 10, (1, 64, 256, 1000000), prepared": partial(prepared, 1, 64, 256, MILLION, True),
    "top 10, (256, 64, 256, 1000000), prepared": partial(prepared, 256, 64, 256, MILLION, True),
    "binary top 10, 1,000 × 1,000,000": partial(binary, 1000, True),
    "binary search, 1,000 × 1,000,000": partial(binary, 1000, False),
}


def table() -> str:
    lines = ["| case | kernels | plain's | MB moved | of plain's | peak MiB | plain's |", "| --- |" + " ---: |" * 6]
    for name, case in CASES.items():
        ours, rival = map(count, case())
        cells = len(ours.kernels), len(rival.kernels), f"{ours.bytes / 1e6:,.1f}", f"{ours.bytes / rival.bytes:.0%}"
        peaks = (f"{each.peak_bytes / 2**20:,.1f}" for each in (ours, rival))
        lines.append(f"| {' | '.join(map(str, (name, *cells, *peaks)))} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
