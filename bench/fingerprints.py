"""Libraries of 2,048-bit fingerprints and of tags, and the rivals that search them."""

import csv
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch

import tversky_kernels as tk

BITS, VOCABULARY = 2048, 1_000_000


@cache
def real() -> np.ndarray:
    """Morgan fingerprints, as bytes, of the 10,000 screening compounds of the WEHI library that ship with RDKit."""
    from rdkit import Chem, RDConfig

    from examples.molecule_search import MORGAN

    with Path(RDConfig.RDDataDir, "Pains", "test_data", "wehi_mols.csv").open() as file:
        molecules = [Chem.MolFromSmiles(smiles) for smiles, _ in csv.reader(file)]
    return tk.binary.pack(MORGAN.GetFingerprints(molecules)).words.numpy().view(np.uint8)


def library(kind: str, count: int, seed: int) -> np.ndarray:
    """Packed bytes. "dense" is noise. "molecular" keeps 15/16 of a real fingerprint's ones and adds 5/16 of another's.

    Libraries have even seeds and queries odd ones. Half of the queries come from molecules that no target comes from.
    """
    random = np.random.default_rng(seed)

    def noise() -> np.ndarray:
        return random.integers(1 << 64, size=(count, BITS // 64), dtype=np.uint64).view(np.uint8)

    if kind == "dense":
        return noise()
    parents = real()[1000:] if seed % 2 == 0 else real()[:2000]
    first, second = (parents[random.integers(len(parents), size=count)] for _ in range(2))
    return first & (noise() | noise() | noise() | noise()) | second & noise() & (noise() | noise() & noise())


def tags(kind: str, count: int, seed: int) -> np.ndarray:
    """20 tags a set, from a million. "uniform" draws them evenly, and "skewed" by Zipf's law."""
    draws = np.random.default_rng(seed).random((count, 20))
    return (draws * VOCABULARY if kind == "uniform" else VOCABULARY**draws - 1).astype(np.int64)


class NumKong:
    """NumKong's Jaccard distances to targets that it has packed ahead, in blocks that fit a cache, on all threads."""

    def __init__(self, targets: np.ndarray, queries: np.ndarray, block: int) -> None:
        import numkong

        self.distances, self.queries, self.block = numkong.jaccards_packed, queries, block
        self.empty = numkong.empty
        self.starts = range(0, len(targets), block)
        self.packed = [numkong.hammings_pack(targets[start : start + block], dtype="uint1") for start in self.starts]
        self.threads = torch.get_num_threads()
        self.pool = ThreadPoolExecutor(self.threads)

    def all_pairs(self) -> np.ndarray:
        (packed,) = self.packed
        out = self.empty((len(self.queries), self.block), dtype="float32")
        edges = pairwise(np.linspace(0, len(self.queries), self.threads + 1, dtype=int).tolist())
        list(
            self.pool.map(lambda e: self.distances(self.queries, packed, out=out, start_row=e[0], end_row=e[1]), edges)
        )
        return np.asarray(out)

    def search(self, threshold: float) -> list[np.ndarray]:
        """It has no search, so its distances are compared with the threshold. A top k would cost at least as much."""

        def hits(packed) -> np.ndarray:
            return np.flatnonzero(np.asarray(self.distances(self.queries, packed)) <= 1 - threshold)

        return list(self.pool.map(hits, self.packed))


def scipy_top(queries, by_tag, sizes: np.ndarray, k: int) -> np.ndarray:
    """The k best Tanimoto scores of each query, from SciPy's product with targets that were transposed ahead."""
    shared = queries @ by_tag
    lengths = np.diff(shared.indptr)
    scores = shared.data / (np.repeat(np.diff(queries.indptr), lengths) + sizes[shared.indices] - shared.data)
    if lengths.max() > 1000:
        rows = [scores[start:stop] for start, stop in pairwise(shared.indptr)]
        return [row[np.argpartition(row, -k)[-k:]] if len(row) > k else row for row in rows]
    padded = np.zeros((len(lengths), max(k, lengths.max())), np.float32)
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = scores
    return np.take_along_axis(padded, np.argpartition(padded, -k)[:, -k:], 1)


class FPSim2:
    """FPSim2's compiled search with its count bounds, on threads that outlive a call. Its engine adds to this."""

    def __init__(self, targets: np.ndarray) -> None:
        from FPSim2.io.backends.base import BaseStorageBackend

        table = self._rows(targets)
        self.table = table[np.argsort(table[:, -1], kind="stable")]
        self.bins = BaseStorageBackend.calc_popcnt_bins(self.table)
        self.threads = torch.get_num_threads()
        self.pool = ThreadPoolExecutor(self.threads)

    @staticmethod
    def _rows(packed: np.ndarray) -> np.ndarray:
        counts = np.bitwise_count(packed.view(np.uint64)).sum(1, dtype=np.uint64)
        return np.column_stack([np.arange(len(packed), dtype=np.uint64), packed.view(np.uint64), counts])

    def search(self, threshold: float, k: int, queries: np.ndarray) -> list[np.ndarray]:
        """Tanimoto hits. One query is split among the threads, and many are dealt out."""
        from FPSim2.FPSim2lib import GenericSearch
        from FPSim2.io.chem import METRICS, get_bounds_range

        jobs = []
        for query in self._rows(queries):
            if bounds := get_bounds_range(query, threshold, None, None, self.bins, "tanimoto"):
                edges = np.linspace(*bounds, 1 + (self.threads if len(queries) == 1 else 1), dtype=int)
                jobs += [(query, self.table, threshold, k, METRICS["tanimoto"], *ends) for ends in pairwise(edges)]
        return list(self.pool.map(lambda job: GenericSearch(*job), jobs))
