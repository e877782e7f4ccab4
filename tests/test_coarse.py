"""The CPU's first pass in 8 bits never changes what `topk` finds."""

import gc
import weakref

import pytest
import torch

import tversky_kernels as tk
from tversky_kernels.backends.cpu import coarse
from tversky_kernels.core import fixed

TARGETS, FEATURES = 5000, 77


@pytest.fixture(autouse=True)
def shortlists(monkeypatch):
    """What each first pass kept."""
    kept, candidates = [], coarse.Coarse.candidates
    monkeypatch.setattr(fixed, "LARGE", 0)
    monkeypatch.setattr(coarse.Coarse, "candidates", lambda *args: kept.append(candidates(*args)) or kept[-1])
    return kept


def assert_exact(a, b, *scalars, k=5, **options):
    prepared, expected = tk.prepare(b, None), tk.topk(a, b, None, k, *scalars, **options)
    for _ in range(3):
        found = tk.topk(a, prepared, None, k, *scalars, **options)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("queries", [1, 2])
@pytest.mark.parametrize("scalars", [(1, 0.5, 0.5), (0.1, 3, 0), (-1, 0.2, -2)])
@pytest.mark.parametrize("scale", [1.0, -0.3])
def test_it_keeps_a_few_targets_and_the_best_among_them(two_threads, shortlists, queries, scalars, scale):
    assert_exact(torch.randn(queries, FEATURES), torch.randn(TARGETS, FEATURES), *scalars, scale=scale)
    assert len(shortlists) == 2 and len(shortlists[0]) < 100


@pytest.mark.parametrize("noise", [0, 1e-7, 1e-4, 1e-2])
def test_targets_that_8_bits_cannot_tell_apart(shortlists, noise):
    a, b = torch.randn(1, FEATURES), torch.randn(TARGETS, FEATURES)
    b[::50] = a + noise * torch.randn(100, FEATURES)
    assert_exact(a, b)
    assert len(shortlists[0]) >= 5


@pytest.mark.parametrize("value", [1e-30, 1e4, 1e30, torch.inf, torch.nan])
@pytest.mark.parametrize("side", ["query", "one strength", "one target", "every target"])
def test_extreme_values(side, value):
    a, b = torch.randn(1, FEATURES), torch.randn(TARGETS, FEATURES)
    {"query": a, "one strength": b[7, :1].abs_(), "one target": b[7], "every target": b}[side].mul_(value)
    assert_exact(a, b)


@pytest.mark.parametrize("flushed", [False, True])
@pytest.mark.parametrize(
    ("size", "scalars", "scale"),
    [(1, [1e-37] * 3, 1), (1, [1e-43] * 3, 1), (1e-36, [1, 0, 0], 1), (1e-35, [1, 0, 0], 1e-11), (1, [1, 1, 1], 0)],
)
def test_scores_that_underflow(flushed, size, scalars, scale):
    a, b = size * torch.randn(1, FEATURES), torch.randn(TARGETS, FEATURES)
    torch.set_flush_denormal(flushed)
    try:
        assert_exact(a, b, *scalars, scale=scale)
    finally:
        torch.set_flush_denormal(False)


def test_the_copy_follows_its_targets(shortlists):
    a = torch.randn(1, FEATURES)
    with torch.inference_mode():
        prepared = tk.prepare(torch.randn(TARGETS, FEATURES), None)
        for row in 10, 20:
            prepared.projections[row] = row * a[0]
            assert [tk.topk(a, prepared, None, 1).indices.item() for _ in range(2)] == [row, row]
    assert len(shortlists) == 2
    copy = weakref.ref(fixed.searches_of(prepared.projections).derived)
    del prepared
    gc.collect()
    assert copy() is None
