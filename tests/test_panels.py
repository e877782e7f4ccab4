"""The CPU's panels, at the edges of their tiles, strips, runs and blocks, and however threads divide them."""

import pytest
import torch

from tests.judge import KINDS, assert_accurate, assert_agrees, label, problem, quarters
from tversky_kernels.backends.cpu import panels, products

DEEP, HIGH = panels.DEPTH + 3, 2 * panels.HEIGHT + 7


@pytest.fixture(params=[1, 2, 6])
def threads(request, two_threads):
    torch.set_num_threads(request.param)


@pytest.mark.parametrize(
    ("batch", "n", "m", "k"),
    [((), 5, 150, DEEP), ((), HIGH, 17, 9), ((), 70, 113, 2 * DEEP), ((3,), 13, 49, 20), ((25,), 7, 3, 5)],
)
@pytest.mark.parametrize("form", ["rows", "y transposed", "both transposed", "added"])
def test_products(threads, batch, n, m, k, form):
    x, y, before = (quarters(*batch, *shape, dtype=torch.float32) for shape in ((n, k), (m, k), (n, m)))
    x = x.mT.contiguous().mT if form == "both transposed" else x
    y = y if form == "rows" else y.mT.contiguous().mT
    got = products.on_panels(before.clone(), x, y, add=form == "added")
    assert torch.equal(got, x @ y.mT + before * (form == "added"))


@pytest.mark.parametrize("shape", [(HIGH, 3, 5, 34), (35, DEEP, DEEP, 70), (40, 4, 70, DEEP)], ids=str)
@pytest.mark.parametrize("options", KINDS[:4], ids=label)
def test_the_single_pass(threads, force_single_pass, shape, options):
    force_single_pass(True)
    assert_agrees("similarity", problem(*shape), straight_through=True, **options)


@pytest.mark.parametrize("options", KINDS, ids=label)
def test_bfloat16_of_odd_depths(two_threads, force_single_pass, options):
    force_single_pass(True)
    assert_accurate(problem(35, 7, DEEP, 70, torch.bfloat16), **options)
