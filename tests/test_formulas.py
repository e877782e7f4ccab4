"""Values and gradients of every reduction and model, on every backend."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import reference
import tversky_kernels as tk
from tests.judge import DTYPES, KINDS, OPTIONS, assert_accurate, assert_agrees, differentiate, label, problem, quarters

A, B = [1.0, 3, 5, 0, 0], [2.0, 1, 0, 4, 0]
COMMON = {
    "product": 5,
    "min": 2,
    "max": 5,
    "mean": 3.5,
    "gmean": 3.146264,
    "softmin": 2.507347,
    "pooled_min": 3,
    "pooled_max": 4,
    "pooled_gmean": 3.464102,
    "pooled_softmin": 2.686738,
}
DISTINCT = {"ignorematch": (5, 4), "subtractmatch": (2, 1), "pooled_subtractmatch": (6, 4), "excess": (7, 5)}
kinds = pytest.mark.parametrize("options", KINDS, ids=label)


@pytest.mark.parametrize("intersection", COMMON)
def test_worked_intersections(backend, intersection):
    for module in tk, reference:
        common, _, _ = module.measures(torch.tensor(A), torch.tensor([B]), None, intersection=intersection)
        assert common.item() == pytest.approx(COMMON[intersection], abs=1e-6)


@pytest.mark.parametrize("difference", DISTINCT)
def test_worked_differences(backend, difference):
    for module in tk, reference:
        _, a_only, b_only = module.measures(torch.tensor(A), torch.tensor([B]), None, difference=difference)
        assert (a_only.item(), b_only.item()) == DISTINCT[difference]


def test_worked_scores(backend):
    a, b = torch.tensor(A), torch.tensor([B])
    assert tk.similarity(a, b, None, 2, 1, 0.25).item() == 2 * 5 - 5 - 1
    assert tk.similarity(a, b, None, 2, 1, 0.25, model="ratio", smoothing=4).item() == 10 / 20
    assert tk.salience(a - 0.5, None).item() == 7.5


@pytest.mark.parametrize("options", OPTIONS, ids=label)
def test_every_option(path, options):
    inputs = problem(n=5, m=4, k=11)
    inputs[0][0], inputs[1][0], inputs[1][1] = 0, 0, inputs[0][1]  # empty sets, and a pair that ties everywhere
    assert_agrees("similarity", inputs, **options)


@pytest.mark.parametrize("intersection", reference.INTERSECTIONS)
def test_straight_through(path, intersection):
    difference = list(reference.DIFFERENCES)[list(reference.INTERSECTIONS).index(intersection) % 3]
    inputs, options = problem(n=5, m=4), {"intersection": intersection, "difference": difference}
    inputs[0][0] = 0
    assert_agrees("similarity", inputs, straight_through=True, **options)
    through, exact = (differentiate(tk.similarity, inputs, straight_through=on, **options) for on in (True, False))
    assert torch.equal(through[0], exact[0]) and not torch.allclose(through[1], exact[1])


def test_straight_through_leaves_excess_exact(path):
    """It does not depend on membership, so the slopes of its two parts cancel."""
    assert_agrees("similarity", problem(n=5, m=4), straight_through=True, difference="excess")


@kinds
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=label)
def test_accuracy(path, dtype, options):
    shape = (19, 8, 40, 18) if "triton" in path else (65, 12, 257, 63)
    assert_accurate(problem(*shape, dtype=dtype), **options)


@kinds
def test_measures(path, options):
    assert_agrees("measures", problem()[:3], **{name: value for name, value in options.items() if name != "model"})


@kinds
def test_batch_axes(path, options):
    assert_agrees("similarity", problem(n=3, m=2, k=5, batch=(2, 2)), **options)


@kinds
def test_paired(path, options):
    assert_agrees("paired_similarity", problem(n=3, m=3, k=5), straight_through=True, **options)


def test_paired_broadcasts(backend):
    a, b = torch.randn(3, 1, 6).double(), torch.randn(4, 6).double()
    assert_agrees("paired_similarity", [a, b, *problem()[2:]], normalize=True)


@pytest.mark.parametrize("leading", [(), (2, 3)])
def test_leading_axes(backend, leading):
    assert_agrees("similarity", [quarters(*leading, 6), *problem()[1:]])


def test_no_bank(path):
    a, b, _, *scalars = problem()
    assert_agrees("similarity", [a, b, None, *scalars])


def test_normalize_and_smoothing(backend):
    inputs = [torch.randn_like(x) for x in problem()[:3]]
    assert_agrees("similarity", inputs, normalize=True, model="ratio", smoothing=0.3)


def test_salience(backend):
    assert_agrees("salience", [quarters(2, 3, 6), quarters(19, 6)])


@pytest.mark.parametrize("model", reference.MODELS)
def test_scale_and_bias(path, model):
    inputs = [*problem(), torch.randn(7, dtype=torch.float64)]
    got = differentiate(lambda *x: tk.similarity(*x[:6], model=model, scale=0.3, bias=x[6]), inputs)
    expected = differentiate(lambda *x: 0.3 * reference.similarity(*x[:6], model=model) + x[6], inputs)
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("model", reference.MODELS)
@pytest.mark.parametrize("scalars", [(0, 0.5, 0.25), (1, 0, 0), (0, 0, 0), (-1, 0.5, -0.25)], ids=label)
def test_zero_and_negative_scalars(path, model, scalars):
    assert_agrees("similarity", problem()[:3] + [torch.tensor(s, dtype=torch.float64) for s in scalars], model=model)


def test_an_unsigned_ratio_uses_the_scalars_magnitudes(path):
    inputs = problem()[:3] + [torch.tensor(s, dtype=torch.float64) for s in (-0.9, 0, 0.6)]
    got = differentiate(tk.similarity, inputs, model="ratio", signed=False)
    expected = differentiate(lambda *x: reference.similarity(*x[:3], *map(abs, x[3:]), model="ratio"), inputs)
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("intersection", ["softmin", "pooled_softmin"])
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=label)
def test_softmin_of_huge_strengths(path, intersection, dtype):
    inputs = [torch.tensor(rows, dtype=dtype) for rows in ([[2000, 1, 900]], [[2001, 5000, 0], [0.5, 0, 1e6]])] + [None]
    got = differentiate(tk.similarity, inputs, intersection=intersection)
    expected = differentiate(
        reference.similarity, [x if x is None else x.double() for x in inputs], intersection=intersection
    )
    torch.testing.assert_close(got, [x.to(dtype) for x in expected])


@pytest.mark.parametrize("options", OPTIONS[::2], ids=label)
def test_a_nan_spreads_along_its_row_only(path, options):
    a, b = quarters(3, 5), quarters(3, 5)
    a[1, 2], b[2, 0], a[2], b[1] = torch.nan, -torch.nan, 0, 0
    expected = a.isnan().any(1)[:, None] | b.isnan().any(1)
    reductions = {"intersection": options["intersection"], "difference": options["difference"]}
    assert torch.equal(tk.measures(a, b, None, **reductions).common.isnan(), expected)
    for model in reference.MODELS:
        assert torch.equal(tk.similarity(a, b, None, 0, 0, 0, model=model, **reductions).isnan(), expected)


@pytest.mark.parametrize("options", OPTIONS, ids=label)
def test_gradcheck(options):
    inputs = [x.requires_grad_() for x in [torch.randn_like(x) for x in problem(3, 4, 6, 2)[:3]] + problem()[3:]]
    assert torch.autograd.gradcheck(lambda *x: tk.similarity(*x, smoothing=2.0, **options), inputs)


@kinds
def test_gradcheck_on_each_backend(backend, options):
    inputs = [x.requires_grad_() for x in [torch.randn_like(x) for x in problem(3, 4, 6, 2)[:3]] + problem()[3:]]
    assert torch.autograd.gradcheck(lambda *x: tk.similarity(*x, **options), inputs, fast_mode=True)


SIZE = st.integers(1, 20)


@settings(max_examples=8)
@given(shape=st.tuples(SIZE, SIZE, SIZE, SIZE), options=st.sampled_from(OPTIONS), seed=st.integers(0, 999))
def test_properties(backend, shape, options, seed):
    torch.manual_seed(seed)
    a, b, features, theta, alpha, beta = inputs = problem(*shape)
    assert_agrees("similarity", inputs, **options)
    scores = tk.similarity(*inputs, **options)
    torch.testing.assert_close(tk.similarity(b, a, features, theta, beta, alpha, **options).T, scores)
    torch.testing.assert_close(tk.similarity(a, b, features.flip(0), theta, alpha, beta, **options), scores)
