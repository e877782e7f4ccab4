"""What a search finds."""

from typing import Any, NamedTuple, Self

from torch import Tensor


class _Pairs(NamedTuple):
    rows: Tensor
    columns: Tensor
    values: Tensor


class Hits(_Pairs):
    """Pairs and their scores, by row and then column. It unpacks as `rows, columns, values`."""

    shape: tuple[int, int] | None = None  # queries and targets

    def __new__(cls, rows: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int] | None = None) -> Self:
        hits = super().__new__(cls, rows, columns, values)
        hits.shape = shape
        return hits

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**{**self._asdict(), "shape": self.shape, **changes})

    def to_scipy(self) -> Any:
        """A CSR matrix [N, M] of the scores. A hit that scores 0 is stored too."""
        from scipy.sparse import csr_matrix

        rows, columns, values = (part.numpy(force=True) for part in self)
        return csr_matrix((values, (rows, columns)), shape=self.shape)
