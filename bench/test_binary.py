"""The binary model against release 0.1.0, FPSim2, NumKong, RDKit, SciPy and plain PyTorch."""

import os
import tracemalloc
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

import tversky_kernels as tk
from bench import fingerprints, plain, release
from bench.problems import MAIN_DTYPE, compiled
from bench.race import DEVICE, Race, seconds

MILLION, SINGLES = 1_000_000, 32
TANIMOTO, AS_RATIO = {"model": "tanimoto"}, {"theta": 1.0, "alpha": 1.0, "beta": 1.0, "model": "ratio"}
JOBS = {"top 10": ("topk", 10), **{f"threshold {least}": ("search", least) for least in (0.7, 0.5, 0.3)}}
pytestmark = pytest.mark.headline
on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="the rivals run on the CPU")


@cache
def packed(kind, count, seed):
    if kind == "molecular":
        pytest.importorskip("rdkit")
    return fingerprints.library(kind, count, seed)


@cache
def bits(kind, count, seed, module=tk.binary):
    return module.from_bytes(packed(kind, count, seed), bitorder="little").to(DEVICE)


def searching(job, kind, queries, module=tk.binary):
    """Single queries differ from call to call, so that what one reads is not in cache for the next."""
    (name, argument), v = JOBS[job], bits(kind, MILLION, 0, module)
    u = bits(kind, SINGLES if queries == 1 else queries, 1, module)
    each = [u[i : i + 1] for i in range(SINGLES)] if queries == 1 else [u]
    return lambda: [getattr(module, name)(one, v, argument, **AS_RATIO) for one in each]


def case(job, kind, queries):
    return f"{job}, {f'{SINGLES} times 1' if queries == 1 else f'{queries:,}'} × 1,000,000, {kind}"


@pytest.mark.parametrize(
    ("rival", "target"), [("0/1 product", 4 if DEVICE == "cpu" else 2), ("RDKit", 30), ("NumKong", 2)]
)
def test_all_pairs(enter, rival, target):
    kind = "molecular" if find_spec("rdkit") else "dense"
    (u, v), rows = (bits(kind, 1000, 1), bits(kind, 5000, 0)), (packed(kind, 1000, 1), packed(kind, 5000, 0))
    ours = partial(tk.binary.similarity, u, v, **TANIMOTO)
    if rival == "RDKit":
        structures = pytest.importorskip("rdkit.DataStructs")
        queries, prints = ([structures.CreateFromBinaryText(row.tobytes()) for row in side] for side in rows)

        def call():
            return [structures.BulkTverskySimilarity(query, prints, 1.0, 1.0) for query in queries]
    elif rival == "NumKong":
        pytest.importorskip("numkong")
        call = fingerprints.NumKong(rows[1], rows[0], len(v)).all_pairs
        np.testing.assert_allclose(1 - call(), ours().cpu(), atol=1e-6)
    else:
        call = partial(torch.nn.functional.linear, u.unpack().to(MAIN_DTYPE), v.unpack().to(MAIN_DTYPE))
    enter("Binary", f"all pairs, 1,000 × 5,000, against {rival}", Race(ours, {rival: call}), target)


@on_cpu
def test_all_dense_pairs(enter):
    ours, before = (
        partial(module.similarity, bits("dense", 1000, 1, module), bits("dense", 5000, 0, module), **AS_RATIO)
        for module in (tk.binary, release.binary())
    )
    enter("Binary, against release 0.1.0", "all pairs, 1,000 × 5,000, dense", Race(ours, {"0.1.0": before}), 1)


def test_weighted_pairs(enter):
    u, v, weights = bits("dense", 300, 1), bits("dense", 5000, 0), torch.rand(2048, device=DEVICE)
    x, y, one = u.unpack().float() * weights, v.unpack().float(), torch.ones((), device=DEVICE)
    totals = y @ weights

    def product(x, y):
        common = x @ y.T
        return plain.score((common, x.sum(1, keepdim=True) - common, totals - common), one, one, one, "ratio")

    rivals = {"plain": partial(product, x, y), "plain compiled": partial(compiled(product), x, y)}
    race = Race(partial(tk.binary.similarity, u, v, weights=weights, **TANIMOTO), rivals)
    enter("Binary", "all pairs with weights, 300 × 5,000, dense", race, 1)


SEARCHES = [(job, "molecular", queries) for queries in (1, 1000) for job in JOBS]
SEARCHES += [(job, "dense", queries) for queries in (1, 100) for job in ("top 10", "threshold 0.7")]


@on_cpu
@pytest.mark.parametrize(("job", "kind", "queries"), SEARCHES)
def test_search_against_the_release(enter, job, kind, queries):
    ours, before = searching(job, kind, queries), searching(job, kind, queries, release.binary())
    for got, expected in zip(ours(), before(), strict=True):
        assert all(map(torch.equal, got, expected))
    race = Race(ours, {"0.1.0": before})
    enter("Binary, against release 0.1.0", case(job, kind, queries), race, 1 if kind == "dense" else 3)


@on_cpu
@pytest.mark.parametrize("threshold", [0.7, 0.4])
def test_self_search(enter, threshold):
    library, old = bits("molecular", 100_000, 0), bits("molecular", 100_000, 0, release.binary())
    ours = partial(tk.binary.neighbors, library, threshold, **TANIMOTO)
    before = partial(release.binary().search, old, old, threshold, **AS_RATIO)
    assert len(ours().rows) == len(before().rows) - len(library)
    race = Race(ours, {"0.1.0": before})
    enter("Binary, against release 0.1.0", f"self-search, threshold {threshold}, 100,000, molecular", race, 4)


@pytest.mark.parametrize("job", ["threshold 0.7", "top 10"])
@pytest.mark.parametrize(("kind", "queries"), [("molecular", 1), ("molecular", 100), ("dense", 1), ("dense", 100)])
def test_search(enter, kind, queries, job):
    ours, ranked = searching(job, kind, queries), job == "top 10"
    rows = packed(kind, SINGLES if queries == 1 else queries, 1)
    each = np.split(rows, SINGLES if queries == 1 else 1)
    if DEVICE == "cpu":
        pytest.importorskip("FPSim2")
        search = partial(fingerprints.FPSim2(packed(kind, MILLION, 0)).search, *((0.0, 10) if ranked else (0.7, 0)))
        rivals = {"FPSim2": lambda: [hits for one in each for hits in search(one)]}
        theirs, values = np.concatenate(rivals["FPSim2"]())["coeff"], torch.cat([found.values for found in ours()])
        assert theirs.max() == values.max() if ranked else len(theirs) == len(values)
    else:
        v, sides = bits(kind, MILLION, 0), [tk.binary.from_bytes(one, bitorder="little").to(DEVICE) for one in each]
        y = v.unpack().half()
        calls = [(u.unpack().half(), y, u.counts, v.counts, ranked) for u in sides]
        forms = {"plain": plain.tanimoto, "plain compiled": torch.compile(plain.tanimoto)}
        rivals = {name: lambda form=form: [form(*call) for call in calls] for name, form in forms.items()}
    enter("Binary", case(job, kind, queries), Race(ours, rivals), 2)


@on_cpu
@pytest.mark.parametrize("job", ["threshold 0.7", "top 10"])
def test_batches_against_numkong(enter, job):
    pytest.importorskip("numkong")
    rival = fingerprints.NumKong(packed("molecular", MILLION, 0), packed("molecular", 1000, 1), 1000)
    race = Race(searching(job, "molecular", 1000), {"NumKong": partial(rival.search, 0.7)})
    enter("Binary", f"{case(job, 'molecular', 1000)}, against NumKong", race, 10)


@on_cpu
@pytest.mark.parametrize("kind", ["uniform", "skewed"])
def test_tags(enter, results, kind):
    sparse = pytest.importorskip("scipy.sparse")
    queries, targets = fingerprints.tags(kind, 1000, 1), fingerprints.tags(kind, 100_000, 0)
    u = tk.binary.from_indices(queries, fingerprints.VOCABULARY)
    tk.binary.topk(u, u, 10, **TANIMOTO)
    tracemalloc.start()  # NumPy allocates the sets and their index
    v = tk.binary.from_indices(targets, fingerprints.VOCABULARY)
    ours = partial(tk.binary.topk, u, v, 10, **TANIMOTO)
    best = ours().values
    figures = {"with its index, MB": v.nbytes / 1e6, "peak, MB": tracemalloc.get_traced_memory()[1] / 1e6}
    tracemalloc.stop()
    results("Sets of tags", f"100,000 sets of 20, {kind}", {"figures": figures})

    def matrix(sets):
        entries = np.ones(len(sets.ones.values), np.float32), sets.ones.values.int().numpy(), sets.ones.starts.numpy()
        return sparse.csr_matrix(entries, shape=sets.shape)

    rival = partial(fingerprints.scipy_top, matrix(u), matrix(v).T.tocsr(), v.counts.float().numpy(), 10)
    np.testing.assert_allclose([row.sum() for row in rival()], best.sum(1), rtol=1e-5)
    enter("Binary", f"top 10, 1,000 × 100,000 sets of 20 tags, {kind}", Race(ours, {"SciPy": rival}), 2)


def resident_bytes(path):
    """How much of a file this process has touched, in whole pages."""
    lines = Path("/proc/self/smaps").read_text().partition(str(path))[2].splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("Rss:"))


@on_cpu
@pytest.mark.skipif(not os.path.exists("/proc/self/smaps"), reason="needs Linux")
def test_ten_million_targets(results, tmp_path):
    query, path = bits("molecular", SINGLES, 1)[0], tmp_path / "library.safetensors"
    tk.binary.topk(query, bits("molecular", 5000, 0), 10, **TANIMOTO)
    library = tk.concat([bits("molecular", MILLION, 0)] * 10).with_ids(f"CHEMBL{row}" for row in range(10 * MILLION))
    figures = {
        "first search, with building the index, s": seconds(lambda: tk.binary.topk(query, library, 10, **TANIMOTO))
    }
    tk.save(library, path)
    figures["file / packed size"] = path.stat().st_size / library.words.nbytes

    def open_from_disk():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return seconds(partial(tk.load, path))

    opening = [1e3 * open_from_disk() for _ in range(9)]
    figures |= {"open from disk, ms": np.median(opening), "slowest of 9, ms": max(opening)}
    mapped = tk.load(path)
    figures["top 10 from disk, ms"] = 1e3 * seconds(lambda: tk.binary.topk(query, mapped, 10, **TANIMOTO))
    figures["of the file touched, %"] = 100 * resident_bytes(path) / path.stat().st_size
    figures["top 10 again, ms"] = 1e3 * seconds(lambda: tk.binary.topk(query, mapped, 10, **TANIMOTO))
    path.unlink()
    results("A binary library in a file", "10,000,000 fingerprints with ids", {"figures": figures})


@on_cpu
def test_reading(results, tmp_path):
    structures, path = pytest.importorskip("rdkit.DataStructs"), tmp_path / "library.fps"
    tk.binary.write_fps(bits("molecular", MILLION, 0).with_ids(f"CHEMBL{row}" for row in range(MILLION)), path)
    prints = [structures.CreateFromBinaryText(row.tobytes()) for row in packed("molecular", 5000, 0)]
    figures = {
        "FPS, lines a second": MILLION / np.median([seconds(partial(tk.binary.read_fps, path)) for _ in range(3)]),
        "5,000 RDKit vectors, ms": 1e3 * np.median([seconds(partial(tk.binary.pack, prints)) for _ in range(3)]),
    }
    path.unlink()
    results("Reading fingerprints", "2,048 positions", {"figures": figures})
