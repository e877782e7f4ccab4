"""The contrast score as an inner product."""

import pytest
import torch

import reference
import tversky_kernels as tk
from tests.judge import differentiate, label, problem

LINEAR = pytest.mark.parametrize("intersection", ["product", "mean", "gmean"])


def inner_products(a, b, features, *scalars, **options):
    return tk.query_vectors(a, features, *scalars, **options) @ tk.target_vectors(b, features, **options).T


@LINEAR
@pytest.mark.parametrize("through", [False, True])
def test_scores_and_gradients(backend, intersection, through):
    inputs, options = problem(), {"intersection": intersection, "straight_through": through}
    expected = differentiate(lambda *x: 0.3 * reference.similarity(*x, **options), inputs)
    torch.testing.assert_close(differentiate(inner_products, inputs, scale=0.3, **options), expected)


@LINEAR
def test_a_head_with_its_bias(intersection):
    head = tk.TverskyProjection(6, 7, 19, bias=True, normalize=True, intersection=intersection).double()
    torch.nn.init.normal_(head.bias)
    x = torch.randn(2, 3, 6).double()
    outputs = head.query_vectors(x) @ head.target_vectors().T, head(x)
    torch.testing.assert_close(*([y, *torch.autograd.grad(y.sin().sum(), list(head.parameters()))] for y in outputs))
    assert head.target_vectors().shape[1] == {"product": 2, "mean": 3, "gmean": 3}[intersection] * 19 + 1


def test_prepared_targets_and_empty_input():
    layer, x = tk.TverskySimilarity(6, 19, normalize=True), torch.randn(5, 6)
    torch.testing.assert_close(layer.query_vectors(x) @ layer.target_vectors(layer.prepare(x)).T, layer(x, x))
    assert layer.query_vectors(x[:0]).shape == layer.target_vectors(x[:0]).shape == (0, 38)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=label)
def test_narrow_dtypes(backend, dtype):
    a, b, features = problem(dtype=dtype)[:3]
    vectors = tk.query_vectors(a, features, scale=0.5), tk.target_vectors(b, features)
    assert vectors[0].dtype == vectors[1].dtype == dtype
    expected = 0.5 * reference.similarity(a.double(), b.double(), features.double())
    torch.testing.assert_close(vectors[0].double() @ vectors[1].double().T, expected)


@LINEAR
def test_compiled_and_transformed(intersection):
    inputs, options = problem(), {"intersection": intersection, "straight_through": True}
    compiled = torch.compile(inner_products, fullgraph=True, backend="aot_eager")
    mapped = torch.func.vmap(inner_products, (0, *[None] * 5))
    for function in compiled, mapped:
        torch.testing.assert_close(*(differentiate(f, inputs, **options) for f in (function, reference.similarity)))


@pytest.mark.parametrize(
    "options", [{"model": "ratio"}, {"intersection": "min"}, {"difference": "subtractmatch"}], ids=label
)
def test_other_settings_say_why_not(options):
    layer = tk.TverskySimilarity(6, 19, **options)
    for vectors in layer.query_vectors, layer.target_vectors:
        with pytest.raises(ValueError, match=f"{next(iter(options))}=.* not an inner product"):
            vectors(torch.randn(2, 6))
