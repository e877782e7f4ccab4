"""Comparing the library with `reference/` under the accuracy rule of docs/accuracy.md."""

import math
from itertools import product

import torch

import reference
import tversky_kernels as tk
from reference.continuous import score

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
OPTIONS = [
    {"intersection": intersection, "difference": difference, "model": model}
    for intersection, difference, model in product(reference.INTERSECTIONS, reference.DIFFERENCES, reference.MODELS)
]
# Between them these use every sum over features, the folded score and both models.
KINDS = [
    {},
    {"model": "ratio"},
    {"intersection": "min", "difference": "subtractmatch"},
    {"intersection": "softmin", "model": "ratio"},
    {"intersection": "gmean", "difference": "pooled_subtractmatch"},
]


def label(value):
    return "-".join(map(str, value.values())) or "default" if isinstance(value, dict) else str(value)


def quarters(*shape, dtype=torch.float64):
    """Small multiples of ¼: their projections are exact in every dtype, and hold zeros and ties."""
    return (torch.randint(-4, 5, shape) / 4).to(dtype)


def problem(n=9, d=6, k=19, m=7, dtype=torch.float64, batch=()):
    """a, b, the bank, and θ, α, β."""
    objects = [quarters(*shape, dtype=dtype) for shape in ((*batch, n, d), (*batch, m, d), (k, d))]
    return objects + [torch.tensor([value], dtype=dtype) for value in (0.9, 0.3, 0.6)]


def differentiate(function, inputs, upstream=None, **options):
    """The output, then each input's gradient."""
    leaves = [x if x is None else x.detach().requires_grad_() for x in inputs]
    out = function(*leaves, **options)
    out = torch.stack(out) if isinstance(out, tuple) else out
    if upstream is None:
        upstream = torch.arange(out.numel()).mul(2.5).cos().view(out.shape)
    present = [x for x in leaves if x is not None]
    return [out.detach(), *torch.autograd.grad(out, present, upstream.to(out), materialize_grads=True)]


def assert_agrees(name, inputs, **options):
    """In float64, where rounding is far below any fault."""
    got, expected = (differentiate(getattr(module, name), inputs, **options) for module in (tk, reference))
    torch.testing.assert_close(got, expected, rtol=1e-10, atol=1e-10)


def _largest_terms(inputs, upstream, model="contrast", **reductions):
    """For the output and the gradients of a, b, the bank and the scalars: (longest sum, largest term)."""
    a, b, features, *scalars = inputs
    pa, pb = a @ features.T, b @ features.T
    _, dpa, dpb, *_ = differentiate(reference.similarity, [pa, pb, None, *scalars], upstream, model=model, **reductions)
    measured = reference.measures(pa, pb, None, **reductions)
    each_pair = [scalar.expand(upstream.shape) for scalar in scalars]
    out, *by_pair = differentiate(lambda *s: score(measured, *s, model), each_pair, upstream)
    term = max((scalar * measure).abs().max() for scalar, measure in zip(scalars, measured, strict=True))
    if reductions.get("difference") == "subtractmatch":
        term = max(term, reference.measures(pa, pb, None, intersection="pooled_max")[0].max())
    (n, k), m, steepest = pa.shape, len(pb), max(dpa.abs().max(), dpb.abs().max())
    return [
        (k, out.abs().max() if model == "ratio" else term),
        (max(k, m), dpa.abs().max() * features.abs().max()),
        (max(k, n), dpb.abs().max() * features.abs().max()),
        (n + m, steepest * max(a.abs().max(), b.abs().max())),
        (max(k, n * m), torch.stack(by_pair).abs().max()),
    ]


def assert_accurate(inputs, **options):
    """No error above twice the plain formulas' in the same dtype, plus √n·ε times the largest term or partial sum."""
    dtype, exact_inputs = inputs[0].dtype, [x.double() for x in inputs]
    upstream = torch.randn(len(inputs[0]), len(inputs[1])).to(dtype)

    def results(function, arguments):
        tensors = differentiate(function, arguments, upstream, **options)
        assert all(tensor.dtype == arguments[0].dtype for tensor in tensors)
        return [tensor.double() for tensor in (*tensors[:4], torch.cat(tensors[4:]))]

    ours, plain = results(tk.similarity, inputs), results(reference.similarity, inputs)
    exact, terms = results(reference.similarity, exact_inputs), _largest_terms(exact_inputs, upstream, **options)
    names = "output", "a", "b", "features", "scalars"
    for name, got, rival, truth, (length, term) in zip(names, ours, plain, exact, terms, strict=True):
        term = term if name == "output" else max(term, truth.abs().max())
        allowed = 2 * (rival - truth).abs().max() + math.sqrt(length) * torch.finfo(torch.float32).eps * term
        assert (got - truth).abs().max() <= allowed, name
