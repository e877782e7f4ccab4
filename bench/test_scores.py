"""Scores against plain PyTorch: the targets first, then every reduction, shape and interface."""

from functools import partial

import pytest
import torch

import reference
import tversky_kernels as tk
from bench import folded, plain, problems
from bench.memory import peak_bytes
from bench.problems import MAIN_DTYPE, describe, stepper, tensors, versus, work_of
from bench.race import DEVICE

SMALL, PER_FEATURE, LARGE = (256, 36, 20, 10), (128, 256, 512, 256), (1024, 768, 1024, 768)
ODD = (203, 77, 333, 151)
MINIMA = {"intersection": "min", "difference": "subtractmatch"}
# (shape, options, target on a CPU, target on a GPU)
TARGETS = [
    ((256, 2048, 224, 555), {}, 2, 1),
    (LARGE, {}, 2, 1),
    ((256, 768, 1024, 16384), {}, 2, 1),
    (SMALL, {}, 1.8, 2),
    (PER_FEATURE, MINIMA, 3, 3),
    *((PER_FEATURE, {"intersection": name}, 3, 3) for name in ("min", "max", "softmin")),
    (PER_FEATURE, {"difference": "subtractmatch"}, 3, 3),
    (LARGE, {"model": "ratio"}, 1.8, 1),
    (LARGE, {"intersection": "pooled_min"}, 1.8, 1),
    (LARGE, {"intersection": "pooled_softmin", "difference": "pooled_subtractmatch"}, 1.8, 1),
]
REDUCTIONS = [
    *({"intersection": name} for name in reference.INTERSECTIONS),
    *({"difference": name} for name in ("subtractmatch", "excess", "pooled_subtractmatch")),
    {"model": "ratio"},
]
SHAPES = [
    (1, 36, 20, 10),
    (1, 768, 1024, 1000),
    (13, 100, 50, 7),
    (37, 300, 129, 2001),
    (5003, 65, 31, 97),
    (777, 515, 900, 1111),
]
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
modes = pytest.mark.parametrize("training", [True, False], ids=["training", "inference"])


@pytest.mark.parametrize("options", [{}, *REDUCTIONS, MINIMA], ids=str)
def test_the_rival_computes_the_same_scores(options):
    inputs = tensors(SMALL, torch.float64, False)
    for rival in plain, folded:
        torch.testing.assert_close(rival.similarity(*inputs, **options), tk.similarity(*inputs, **options))


@pytest.mark.headline
@pytest.mark.parametrize(("shape", "options", "on_cpu", "on_gpu"), TARGETS, ids=str)
def test_targets(enter, shape, options, on_cpu, on_gpu):
    race = problems.with_details(problems.scores(shape, MAIN_DTYPE, **options), shape, **options)
    enter("Training", describe(shape, MAIN_DTYPE, **options), race, on_cpu if DEVICE == "cpu" else on_gpu)


@pytest.mark.parametrize("options", [{}, MINIMA], ids=str)
@pytest.mark.parametrize("times", [1, 10])
def test_memory_growth(results, options, times):
    n, _, k, m = shape = (128 * times, 256, 512, 256 * times)
    peak = peak_bytes(stepper(partial(tk.similarity, **options), tensors(shape, torch.float32, True)), DEVICE)
    figures = {"peak MiB": peak / 2**20, "floats for each of (N + M)·K + N·M": peak / 4 / ((n + m) * k + n * m)}
    results("Memory growth", describe(shape, torch.float32, **options), {"figures": figures})


@modes
@dtypes
@pytest.mark.parametrize("options", REDUCTIONS, ids=str)
def test_reductions(enter, options, dtype, training):
    enter("Reductions", describe(ODD, dtype, training, **options), problems.scores(ODD, dtype, training, **options))


@modes
@dtypes
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shapes(enter, shape, dtype, training):
    enter("Shapes", describe(shape, dtype, training), problems.scores(shape, dtype, training))


@modes
@pytest.mark.parametrize("options", [{"model": "ratio"}, MINIMA], ids=str)
@pytest.mark.parametrize("shape", [SHAPES[0], SHAPES[3], SHAPES[4]], ids=str)
def test_shapes_of_other_reductions(enter, shape, options, training):
    race = problems.scores(shape, MAIN_DTYPE, training, **options)
    enter("Shapes", describe(shape, MAIN_DTYPE, training, **options), race)


def interface(name, shape, dtype, training):
    n, d, k, m = shape
    inputs, work = tensors(shape, dtype, training), work_of(shape, dtype, training)
    if name == "torch.ops":
        return versus(torch.ops.tversky_kernels.similarity, plain.similarity, inputs, work)
    if name == "measures":
        return versus(tk.measures, plain.measures, inputs[:3], work_of(shape, dtype, training, model="measures"))
    if name == "salience":
        return versus(tk.salience, plain.salience, inputs[0:3:2], work_of((n, d, k, 0), dtype, training))
    if name == "paired_similarity":
        work = work_of((n, d, k, n), dtype, training, n)
        return versus(tk.paired_similarity, plain.paired_similarity, tensors((n, d, k, n), dtype, training), work)
    if name == "topk":
        return versus(lambda *x: tk.topk(*x[:3], 5, *x[3:]), lambda *x: plain.similarity(*x).topk(5), inputs, work)
    if name == "cross_entropy":
        target = torch.randint(m, (n,), device=DEVICE)
        ours, rival = (partial(_loss, module, target, k**-0.5) for module in (tk, plain))
        return versus(ours, rival, inputs, work)
    sizes, objects = ((d, m, k), inputs[:1]) if name == "TverskyProjection" else ((d, k), inputs[:2])
    layer = getattr(tk, name)(*sizes, device=DEVICE, dtype=dtype).requires_grad_(training)

    def rival(a, b=None):
        return layer.scale * plain.similarity(a, layer.weight if b is None else b, layer.features, *layer.scalars())

    return versus(layer, rival, objects, work, list(layer.parameters()) if training else None)


def _loss(module, target, scale, a, b, features, *scalars):
    return module.cross_entropy(a, b, features, target, *scalars, scale=scale)


NAMES = [
    "TverskyProjection",
    "TverskySimilarity",
    "torch.ops",
    "paired_similarity",
    "measures",
    "salience",
    "cross_entropy",
]


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((33, 50, 24, 12), torch.float32), ((600, 384, 500, 900), torch.float32), ((600, 384, 500, 900), torch.bfloat16)],
    ids=str,
)
@pytest.mark.parametrize(
    ("name", "training"), [*((name, mode) for name in NAMES for mode in (True, False)), ("topk", False)]
)
def test_interfaces(enter, name, shape, dtype, training):
    enter("Interfaces", describe(shape, dtype, training, name=name), interface(name, shape, dtype, training))
