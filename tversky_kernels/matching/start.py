"""What either construction gives: the values that a contrast layer with β = 0 starts from."""

from typing import NamedTuple

import torch
from torch import Tensor

from tversky_kernels import functional
from tversky_kernels.backends.choice import use_backend

TRIAL_CLASSES = 1024


def trial_rows(per_class: Tensor) -> Tensor:
    """Enough of the classes to compare two starts on."""
    return per_class[:: -(-len(per_class) // TRIAL_CLASSES)]


class Start(NamedTuple):
    prototypes: Tensor
    features: Tensor
    theta: float
    alpha: float
    scale: float

    def scores(self, x: Tensor, stored_as: torch.dtype) -> Tensor:
        """In x's dtype, once the parameters are rounded."""
        prototypes, features = (values.to(stored_as).to(x.dtype) for values in (self.prototypes, self.features))
        with use_backend("torch"):  # nothing is compiled for a few trials
            return functional.similarity(x, prototypes, features, self.theta, self.alpha, 0.0, scale=self.scale)
