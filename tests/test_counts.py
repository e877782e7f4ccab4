"""The work that the Triton backend would give an H100, in bfloat16, beside eager plain PyTorch's."""

import pytest
import torch

from tests.judge import OPTIONS, label

pytest.importorskip("triton")

from bench import counted
from bench.counted import LARGE, LOSS, MID, MILLION, MINIMA, SMALL, training
from bench.counting import H100, PRODUCTS, count
from tversky_kernels.backends import fallback
from tversky_kernels.core.formulas import LEAST
from tversky_kernels.core.plan import make_plan
from tversky_kernels.core.values import Problem

functions_and_layers = pytest.mark.parametrize("layer", [False, True], ids=["function", "layer"])


def share_of_bytes(pair):
    return count(pair.ours).bytes / count(pair.plain).bytes


@functions_and_layers
@pytest.mark.parametrize("options", OPTIONS, ids=label)
def test_a_small_head_is_three_kernels(layer, options):
    names = [kernel.name for kernel in count(training(SMALL, layer=layer, **options).ours).kernels]
    assert names == ["single_pass_kernel", "single_pass_backward_kernel", "totals_kernel"]


@functions_and_layers
@pytest.mark.parametrize(
    ("shape", "options", "most"),
    [(shape, *case) for shape in (MID, LARGE) for case in (({}, 14), ({"model": "ratio"}, 24))]
    + [((128, 256, 512, 256), MINIMA, 20)],
    ids=label,
)
def test_kernels_of_a_training_step(layer, shape, options, most):
    assert 0 < len(count(training(shape, layer=layer, **options).ours).kernels) <= most


@functions_and_layers
def test_bytes_of_a_large_layer(layer):
    assert 0.3 < share_of_bytes(training(LARGE, layer=layer)) <= 0.6


@pytest.mark.parametrize(
    ("shape", "options"),
    [(shape, options) for shape in (MID, (1001, 768, 515, 2777)) for options in ({}, {"model": "ratio"})]
    + [((1001, 768, 512, 2777), {"loss": True})],
    ids=label,
)
def test_only_the_users_own_scores_are_unaligned(shape, options):
    products = [k for k in count(training(shape, layer=True, **options).ours).kernels if k.name in PRODUCTS]
    unaligned = {matrix.shape for kernel in products for matrix in kernel.arguments.values() if not matrix.aligned}
    (n, _, _, m), folded = shape, not options
    assert products and unaligned <= ({(n, m), (m, n)} if folded else set())


def test_a_tall_batch_has_no_long_loop_on_few_programs():
    kernels = count(training((65536, 64, 128, 10), **MINIMA).ours).kernels
    sums = [kernel.arguments for kernel in kernels if kernel.name == "feature_sums_backward_kernel"]
    assert len(sums) == 2
    assert all(launch["programs"] >= H100.processors and launch["run"] <= 1024 for launch in sums)


@pytest.mark.parametrize(("layer", "share", "mebibytes"), [(False, 0.5, 800), (True, 0.6, 1100)])
def test_the_loss(layer, share, mebibytes):
    ours, plain = map(count, training(LOSS, loss=True, layer=layer))
    assert len(ours.kernels) <= 200 and ours.bytes <= share * plain.bytes
    assert 400 << 20 < ours.peak_bytes <= mebibytes << 20


@pytest.mark.parametrize(
    ("queries", "sizes", "ranked", "share"),
    [(1, (768, 1024, 50257), False, 0.4), (1, (64, 256, MILLION), True, 0.4), (256, (64, 256, MILLION), True, 0.6)],
)
def test_prepared_targets_are_read_once(queries, sizes, ranked, share):
    pair, (_, k, m) = counted.prepared(queries, *sizes, ranked), sizes
    assert share_of_bytes(pair) <= share
    assert 2 * m * k < count(pair.ours).bytes < 1.15 * 2 * m * (k + queries)  # and the scores written once


@pytest.mark.parametrize("ranked", [True, False])
def test_binary_searches_make_no_pass_over_their_scores(ranked):
    assert 0.05 < share_of_bytes(counted.binary(1000, ranked)) <= 0.25


def test_the_fallback_keeps_16_bit_products_and_cuts_few_chunks():
    x, scalar, backend = counted.meta(4096, 1024), counted.meta(1), fallback.TorchBackend()
    assert backend.operand_dtype(Problem(x, x, None, scalar, scalar, scalar, None, make_plan())) == torch.bfloat16
    kernels = count(lambda: backend.feature_sums(counted.meta(4096, 4096, dtype=torch.float32), x, x, LEAST)).kernels
    assert 0 < sum(kernel.name == "minimum" for kernel in kernels) < 400
