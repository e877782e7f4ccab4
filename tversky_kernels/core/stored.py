"""What a thing hands over to be saved."""

from typing import Any, NamedTuple

from torch import Tensor


class Stored(NamedTuple):
    tensors: dict[str, Tensor]
    facts: dict[str, Any]  # anything that JSON holds


def own_rows(x: Tensor) -> Tensor:
    """A pickle of a view would hold all that the view was cut from."""
    return x.clone() if x.untyped_storage().nbytes() > x.nbytes else x
