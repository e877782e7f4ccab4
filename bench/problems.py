"""Races of the continuous model against plain PyTorch."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch

import tversky_kernels as tk
from bench import folded, plain
from bench.race import DEVICE, Race, Work
from tversky_kernels.core.plan import make_plan

# The dtype that the targets are set for.
MAIN_DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
# Eager broadcasting holds several tensors of N·M·K elements. Past this size it would push a CPU host into swap.
LARGEST_BROADCAST = 1 << 28


def describe(shape: tuple[int, ...], dtype: torch.dtype, training: bool = True, **options: str) -> str:
    mode = "training" if training else "inference"
    return f"{' + '.join(options.values()) or 'default'}, {shape}, {str(dtype)[6:]}, {mode}"


def tensors(shape: tuple[int, ...], dtype: torch.dtype, training: bool) -> list[torch.Tensor]:
    n, d, k, m = shape
    values = [torch.randn(n, d), torch.randn(m, d) * d**-0.25, torch.randn(k, d) * d**-0.5]
    values += [torch.tensor([scalar]) for scalar in (1.0, 0.6, 0.4)]
    return [value.to(DEVICE, dtype).requires_grad_(training) for value in values]


def stepper(function: Callable, inputs: list[torch.Tensor], leaves: list[torch.Tensor] | None = None) -> Callable:
    """A call of the function, with its backward pass if anything is being trained."""
    leaves = [x for x in inputs if x.requires_grad] + (leaves or [])
    upstream = []

    def step():
        out = function(*inputs)
        if not leaves:
            return out
        outputs = list(out) if isinstance(out, tuple) else [out]
        upstream[:] = upstream or map(torch.randn_like, outputs)
        return torch.autograd.grad(outputs, leaves, upstream)

    return step


def compiled(function: Callable) -> Callable:
    return torch.compile(function, fullgraph=True, dynamic=False)


def versus(ours: Callable, rival: Callable, inputs: list[torch.Tensor], work: Work, leaves=None) -> Race:
    """Both sides eager and compiled."""
    step = partial(stepper, inputs=inputs, leaves=leaves)
    rivals = {"plain": step(rival), "plain compiled": step(compiled(rival))}
    return Race(step(ours), rivals, {"ours compiled": step(compiled(ours))}, work)


def work_of(
    shape: tuple[int, ...], dtype: torch.dtype, training: bool, pairs: int | None = None, **options: str
) -> Work:
    n, d, k, m = shape
    plan = make_plan(True) if options.get("model") == "measures" else make_plan(**options)
    pairs, pulls = n * m if pairs is None else pairs, [*plan.pulls_on_a.values(), *plan.pulls_on_b.values()]
    statistics = [*plan.statistics, *pulls * training]
    passes, elements = [len(s.own) for s in statistics], sum(s.per_feature for s in statistics)
    projections = (1 + 2 * training) * (n + m) * d * k
    traffic = (1 + training) * ((n + m + k) * d + pairs) * dtype.itemsize
    return Work(dtype, projections + (sum(passes) - elements) * pairs * k, elements * pairs * k, traffic)


def out_of_memory() -> None:
    raise MemoryError


def scores(shape: tuple[int, ...], dtype: torch.dtype, training: bool = True, **options: str) -> Race:
    inputs, (n, _, k, m) = tensors(shape, dtype, training), shape
    work = work_of(shape, dtype, training, **options)
    race = versus(partial(tk.similarity, **options), partial(plain.similarity, **options), inputs, work)
    if work.elements:
        # In one graph with the rest, the compiler may write out the whole broadcast for the backward pass.
        apart = partial(plain.similarity, feature_sum=compiled(plain.broadcast_sum), **options)
        race.rivals["plain, sum compiled"] = stepper(apart, inputs)
    if work.elements and DEVICE == "cpu" and n * m * k > LARGEST_BROADCAST:
        race.rivals["plain"] = out_of_memory
    return race


def with_details(race: Race, shape: tuple[int, ...], **options: str) -> Race:
    """Add peak memory, the tuned rival, and KeOps where it applies."""
    tuned, inputs = partial(folded.similarity, **options), tensors(shape, MAIN_DTYPE, True)
    if race.work.elements:
        race.tuned["same library"] = stepper(partial(tuned, feature_sum=compiled(plain.broadcast_sum)), inputs)
    else:
        race.tuned |= {
            "same library": stepper(tuned, inputs),
            "same library compiled": stepper(compiled(tuned), inputs),
        }
    if race.work.elements and find_spec("pykeops"):
        keops = partial(plain.similarity, feature_sum=plain.keops_sum, **options)
        race.rivals["KeOps"] = stepper(keops, tensors(shape, torch.float32, True))
    race.memory = True
    return race
