"""Libraries of 2,048-bit fingerprints, and FPSim2's search over them."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise

import numpy as np
import torch

import tversky_kernels as tk

BITS = 2048


@cache
def real() -> np.ndarray:
    """Morgan fingerprints of RDKit's NCI molecules, as bytes."""
    from examples.molecule_search import fingerprints, nci_molecules

    return np.packbits(fingerprints(nci_molecules()), axis=1, bitorder="little")


def library(kind: str, count: int, seed: int) -> np.ndarray:
    """Packed bytes. "molecular" keeps ¾ of one real fingerprint's bits and adds ½ of another's. "dense" is noise."""
    random = np.random.default_rng(seed)

    def noise() -> np.ndarray:
        return random.integers(1 << 64, size=(count, BITS // 64), dtype=np.uint64).view(np.uint8)

    if kind == "dense":
        return noise()
    first, second = (real()[random.integers(len(real()), size=count)] for _ in range(2))
    return first & (noise() | noise()) | second & noise()


class FPSim2:
    """FPSim2's compiled search with its count bounds, on threads that outlive a call. Its engine adds to this."""

    def __init__(self, targets: np.ndarray, queries: np.ndarray) -> None:
        from FPSim2.io.backends.base import BaseStorageBackend

        table = self._rows(targets)
        self.table, self.queries = table[np.argsort(table[:, -1], kind="stable")], self._rows(queries)
        self.bins = BaseStorageBackend.calc_popcnt_bins(self.table)
        self.threads = torch.get_num_threads()
        self.pool = ThreadPoolExecutor(self.threads)

    @staticmethod
    def _rows(packed: np.ndarray) -> np.ndarray:
        counts = tk.binary.from_bytes(packed).counts.numpy().astype(np.uint64)
        return np.column_stack([np.arange(len(packed), dtype=np.uint64), packed.view(np.uint64), counts])

    def search(self, threshold: float, k: int = 0) -> list[np.ndarray]:
        """Tanimoto hits. One query is split among the threads, and many are dealt out."""
        from FPSim2.FPSim2lib import GenericSearch
        from FPSim2.io.chem import METRICS, get_bounds_range

        jobs = []
        for query in self.queries:
            if bounds := get_bounds_range(query, threshold, None, None, self.bins, "tanimoto"):
                edges = np.linspace(*bounds, 1 + (self.threads if len(self.queries) == 1 else 1), dtype=int)
                jobs += [(query, self.table, threshold, k, METRICS["tanimoto"], *ends) for ends in pairwise(edges)]
        return list(self.pool.map(lambda job: GenericSearch(*job), jobs))
