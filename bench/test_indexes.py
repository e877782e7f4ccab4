"""Serving fixed targets: FAISS against `topk` on MiniLM's embeddings of WordNet's nouns, and opening stored ones."""

import statistics
from functools import partial
from pathlib import Path

import pytest
import torch

import tversky_kernels as tk
from bench.race import seconds

WORDNET = Path("/usr/share/wordnet")
TARGETS, QUERIES, FEATURES, TOP, LINKS = 20_000, 1_000, 256, 10, 32
STORED, STORED_FEATURES = 1_000_000, 128


def embeddings():
    if not WORDNET.exists():
        pytest.skip("needs Debian's wordnet-base")
    from examples import wordnet

    encoder, (train, validation, _) = wordnet.Encoder(wordnet.ENCODER, bfloat16=False), wordnet.read_splits(WORDNET)
    return [
        encoder([pairs.terms[i] for i in torch.randperm(len(pairs.terms))[:count]])
        for pairs, count in ((validation, QUERIES), (train, TARGETS))
    ]


@torch.no_grad()
def test_indexes(results):
    faiss = pytest.importorskip("faiss")
    faiss.omp_set_num_threads(torch.get_num_threads())
    torch.manual_seed(0)
    a, b = embeddings()
    layer = tk.TverskySimilarity(a.shape[1], FEATURES)
    prepared, targets = layer.prepare(b), layer.target_vectors(b).numpy()
    exact = layer.topk(a, prepared, TOP)

    def record(name, search):
        _, found = search()
        recall = (exact.indices[:, :, None] == torch.as_tensor(found)[:, None]).any(2).float().mean().item()
        each = statistics.median(seconds(search) for _ in range(3)) / QUERIES
        figures = {"recall, %": 100 * recall, "µs a query": 1e6 * each}
        results(f"Vector indexes: top {TOP}, {QUERIES:,} × {TARGETS:,}, K = {FEATURES}", name, {"figures": figures})
        print(f"\n{name}: {figures}")

    def search(index):
        return index.search(layer.query_vectors(a).numpy(), TOP)

    raw, flat = faiss.IndexFlatIP(b.shape[1]), faiss.IndexFlatIP(targets.shape[1])
    graph, centred = (faiss.IndexHNSWFlat(targets.shape[1], LINKS, faiss.METRIC_INNER_PRODUCT) for _ in range(2))
    for index, rows in ((raw, b.numpy()), (flat, targets), (graph, targets), (centred, targets - targets.mean(0))):
        index.add(rows)
    torch.testing.assert_close(torch.from_numpy(search(flat)[0]), exact.values)

    record("`topk`, prepared", partial(layer.topk, a, prepared, TOP))
    record("flat index of the embeddings themselves", partial(raw.search, a.numpy(), TOP))
    record("flat index", partial(search, flat))
    for name, index, breadths in (("HNSW", graph, [64]), ("HNSW, centred", centred, [16, 64, 256])):
        for breadth in breadths:
            index.hnsw.efSearch = breadth
            record(f"{name}, `efSearch` {breadth}", partial(search, index))


def test_opening_stored_targets(results, tmp_path):
    """The file was just written, so it is in the system's cache."""
    torch.manual_seed(0)
    layer, a, path = tk.TverskySimilarity(16, STORED_FEATURES), torch.randn(1, 16), tmp_path / "targets.safetensors"
    prepared = layer.prepare(torch.randn(STORED, 16))
    tk.save(prepared, path)
    torch.testing.assert_close(layer.topk(a, tk.load(path), TOP), layer.topk(a, prepared, TOP))

    calls = {"open": partial(tk.load, path), "open and search": lambda: layer.topk(a, tk.load(path), TOP)}
    figures = {
        f"ms to {name}": 1e3 * statistics.median(seconds(call) for _ in range(5)) for name, call in calls.items()
    }
    figures["MiB"] = path.stat().st_size / 2**20
    path.unlink()
    results("Stored targets", f"{STORED:,} prepared, K = {STORED_FEATURES}", {"figures": figures})
    print(f"\n{figures}; the target is 50 ms to open")
