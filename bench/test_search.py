"""The binary model against RDKit, FPSim2 and plain PyTorch, and top-k over a million prepared targets."""

from functools import cache, partial
from importlib.util import find_spec

import pytest
import torch

import tversky_kernels as tk
from bench import fingerprints, plain
from bench.memory import peak_bytes
from bench.problems import MAIN_DTYPE, compiled, tensors
from bench.race import DEVICE, Race, Work

MILLION = 1_000_000
TANIMOTO = {"theta": 1.0, "alpha": 1.0, "beta": 1.0, "model": "ratio"}
pytestmark = pytest.mark.headline


@cache
def packed(kind, count, seed):
    if kind == "molecular":
        pytest.importorskip("rdkit")
    return fingerprints.library(kind, count, seed)


def on_device(*libraries):
    return [tk.binary.from_bytes(library).to(DEVICE) for library in libraries]


@pytest.mark.parametrize(("rival", "target"), [("0/1 product", 4 if DEVICE == "cpu" else 2), ("RDKit", 30)])
def test_all_pairs(enter, rival, target):
    rows = packed("molecular" if find_spec("rdkit") else "dense", 5000, 0)
    u, v = on_device(rows[:1000], rows)
    if rival == "RDKit":
        structures = pytest.importorskip("rdkit.DataStructs")
        prints = [structures.CreateFromBinaryText(row.tobytes()) for row in rows]

        def call():
            return [structures.BulkTverskySimilarity(query, prints, 1.0, 1.0) for query in prints[:1000]]
    else:
        call = partial(torch.nn.functional.linear, u.unpack().to(MAIN_DTYPE), v.unpack().to(MAIN_DTYPE))
    race = Race(partial(tk.binary.similarity, u, v, **TANIMOTO), {rival: call})
    enter("Binary", f"all pairs, 1,000 × 5,000, against {rival}", race, target)


def test_weighted_pairs(enter):
    (u, v), weights = on_device(packed("dense", 300, 1), packed("dense", 5000, 0)), torch.rand(2048, device=DEVICE)
    x, y = u.unpack().float() * weights, v.unpack().float() * weights
    one = torch.ones((), device=DEVICE)

    def products(x, y):
        common = x @ plain.present(y).T
        return plain.score((common, x @ plain.absent(y).T, plain.absent(x) @ y.T), one, one, one, "ratio")

    rivals = {"plain": partial(products, x, y), "plain compiled": partial(compiled(products), x, y)}
    race = Race(partial(tk.binary.similarity, u, v, weights=weights, **TANIMOTO), rivals)
    enter("Binary", "all pairs with weights, 300 × 5,000, dense", race)


@pytest.mark.parametrize("job", ["threshold 0.7", "top 10"])
@pytest.mark.parametrize(("kind", "queries"), [("molecular", 1), ("molecular", 1000), ("dense", 1), ("dense", 100)])
def test_search(enter, kind, queries, job):
    libraries = packed(kind, MILLION, 0), packed(kind, queries, 1)
    v, u = on_device(*libraries)
    ranked = job == "top 10"
    ours = partial(tk.binary.topk, u, v, 10, **TANIMOTO) if ranked else partial(tk.binary.search, u, v, 0.7, **TANIMOTO)
    if DEVICE == "cpu":
        pytest.importorskip("FPSim2")
        rivals = {"FPSim2": partial(fingerprints.FPSim2(*libraries).search, *((0.0, 10) if ranked else (0.7,)))}
        theirs = torch.cat([torch.from_numpy(hits["coeff"].copy()) for hits in rivals["FPSim2"]()] or [torch.empty(0)])
        assert theirs.max() == ours().values.max() if ranked else len(theirs) == len(ours().values)
    else:
        product = partial(plain.tanimoto, u.unpack().half(), v.unpack().half(), u.counts, v.counts, ranked)
        rivals = {"plain": product, "plain compiled": torch.compile(product)}
    enter("Binary", f"{job}, {queries:,} × 1,000,000, {kind}", Race(ours, rivals), 2)


def test_ten_million_targets(results):
    rows = packed("dense", MILLION, 0)[None].repeat(10, 0).reshape(10 * MILLION, -1)

    def build_and_search():
        (targets,) = on_device(rows)
        return tk.binary.topk(targets[:10], targets, 10, **TANIMOTO), tk.binary.search(
            targets[:10], targets, 0.7, **TANIMOTO
        )

    peak = peak_bytes(build_and_search, DEVICE)
    figures = {
        "packed, MiB": rows.nbytes / 2**20,
        "peak, MiB": peak / 2**20,
        "extra, %": 100 * (peak / rows.nbytes - 1),
    }
    results("Memory of a binary library", "load and search 10,000,000 targets", {"figures": figures})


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
