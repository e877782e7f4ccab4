"""Keeping each row's k best scores as blocks of columns go by."""

import torch
from torch import Tensor

from tversky_kernels.core.values import TopK


class Ranking:
    """Best first, ties to the lower index, and NaN above everything as in `torch.topk`. Offer columns in order."""

    def __init__(self, k: int) -> None:
        self.k = k
        # Candidates stay in the order of their indices until the end.
        self.values: list[Tensor] = []
        self.indices: list[Tensor] = []

    def offer(self, scores: Tensor, start: int) -> None:
        self._keep(scores, torch.arange(start, start + scores.shape[1], device=scores.device).expand_as(scores))
        if sum(values.shape[1] for values in self.values) >= max(4 * self.k, 1024):
            self._merge()

    def result(self) -> TopK:
        self._merge()
        values, order = self.values[0].sort(dim=1, descending=True, stable=True)
        return TopK(values, self.indices[0].gather(1, order))

    def _merge(self) -> None:
        values, indices = torch.cat(self.values, 1), torch.cat(self.indices, 1)
        self.values, self.indices = [], []
        self._keep(values, indices)

    def _keep(self, values: Tensor, indices: Tensor) -> None:
        width = values.shape[1]
        if width > self.k:
            # `topk` breaks ties as it likes, so it only supplies the cut-off.
            cut, nan = values.topk(self.k).values[:, -1:], values.isnan()
            earliness = torch.arange(width, 0, -1, dtype=torch.int32, device=values.device)
            tier = torch.where(cut.isnan(), nan.int(), (nan | (values > cut)).int() * 2 + (values == cut))
            chosen = (tier * width + earliness).topk(self.k).indices.sort().values
            values, indices = values.gather(1, chosen), indices.gather(1, chosen)
        self.values.append(values)
        self.indices.append(indices)


def joined(rankings: list[Ranking]) -> TopK:
    """The results for consecutive groups of rows, as one."""
    results = [ranking.result() for ranking in rankings]
    return results[0] if len(results) == 1 else TopK(*map(torch.cat, zip(*results, strict=True)))
