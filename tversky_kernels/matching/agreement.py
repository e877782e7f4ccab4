"""How closely one head's outputs follow another's."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

Keep = Literal["logits", "softmax"]


class Agreement(NamedTuple):
    """A new head against the old one, on `rows` inputs that were not fitted."""

    error: float  # the root mean square of the difference, as a share of the old outputs' own
    probability_gap: float  # the largest change in any softmax probability
    same_top: float  # the share of the rows whose best output is the same
    rows: int

    @classmethod
    def of(cls, new: Tensor, old: Tensor, keep: Keep) -> "Agreement":
        gap = (new.softmax(1) - old.softmax(1)).abs().max().item()
        same_top = (new.argmax(1) == old.argmax(1)).float().mean().item()
        return cls(relative_error(new, old, keep), gap, same_top, len(old))

    def __str__(self) -> str:
        return (
            f"error {self.error:.2%}, probabilities within {self.probability_gap:.2g}, "
            f"and the same best output on {self.same_top:.1%} of {self.rows} rows"
        )


def relative_error(new: Tensor, old: Tensor, keep: Keep) -> float:
    """Logits can share an offset far above their spread, which would hide an error, so they are also centred."""
    centred = _share(centre(new - old, 1), centre(old, 1))
    return centred if keep == "softmax" else max(centred, _share(new - old, old))


def centre(x: Tensor, dim: int) -> Tensor:
    return x - x.mean(dim, keepdim=True)


def _share(difference: Tensor, whole: Tensor) -> float:
    # Outputs that are all zero have no size to compare with, so the error is then absolute.
    size = whole.square().mean().sqrt().item() or 1.0
    return torch.nan_to_num(difference.square().mean().sqrt(), torch.inf).item() / size
