"""Top-k over a million prepared targets."""

from functools import partial
from importlib.util import find_spec

import pytest
import torch

import tversky_kernels as tk
from bench import folded, plain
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
    # A CPU reads a byte for each strength if there is one query.
    traffic = strengths.numel() if DEVICE == "cpu" and queries == 1 else strengths.nbytes
    work = Work(MAIN_DTYPE, 2 * queries * k * MILLION, traffic=traffic)
    race = Race(partial(tk.topk, a, prepared, features, 10, *scalars), rivals, work=work)
    vectors, query = (
        folded.target_vectors(strengths),
        lambda: folded.query_vectors(plain.activate(a, features), *scalars),
    )

    def on_the_same_library():
        x = query()
        return plain.chunked_topk(lambda j: folded.linear(x, vectors[j]), MILLION, 10, chunk)

    race.tuned["same library"] = on_the_same_library
    if DEVICE == "cpu" and find_spec("faiss"):
        import faiss

        faiss.omp_set_num_threads(torch.get_num_threads())
        (index := faiss.IndexFlatIP(2 * k)).add(vectors.numpy())
        race.tuned["FAISS flat"] = lambda: index.search(query().numpy(), 10)
    for _ in range(2):  # on a CPU, the second search makes the 8-bit copy
        torch.testing.assert_close(race.ours().values, on_the_same_library()[0], rtol=0.02, atol=0)
    enter("Continuous top-k", f"top 10, {queries} × 1,000,000 prepared, K = {k}", race, 2)
