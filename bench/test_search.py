"""Top-k over a million prepared targets."""

from functools import partial

import pytest

import tversky_kernels as tk
from bench import plain
from bench.problems import MAIN_DTYPE, compiled, tensors
from bench.race import DEVICE, Race, Work

MILLION = 1_000_000
pytestmark = pytest.mark.headline


@pytest.mark.parametrize("queries", [1, 16, 256])
def test_continuous_topk(enter, queries):
    k = 256
    a, b, features, *scalars = tensors((queries, 64, k, MILLION), MAIN_DTYPE, False)
    prepared, strengths = tk.prepare(b, features), plain.activate(b, features)
    lacking = plain.absent(strengths)

    def chunked(score, chunk):
        x = plain.activate(a, features)
        return plain.chunked_topk(lambda j: score(x, strengths[j], lacking[j], *scalars), MILLION, 10, chunk)

    chunk = {1: 25_000, 16: 10_000, 256: 5_000}[queries] * (1 if DEVICE == "cpu" else 20)
    rivals = {
        "plain": partial(chunked, plain.kept_scores, chunk),
        "plain compiled": partial(chunked, compiled(plain.kept_scores), chunk),
    }
    work = Work(MAIN_DTYPE, 2 * queries * k * MILLION, traffic=strengths.nbytes)
    race = Race(partial(tk.topk, a, prepared, features, 10, *scalars), rivals, work=work)
    enter("Continuous top-k", f"top 10, {queries} × 1,000,000 prepared, K = {k}", race, 2)
