"""The construction for any other weight W [M, d]. It spends one direction, m, on an offset.

B [r, d] is orthonormal and normal to m, W is about w·B, and c_k exceeds every |w_k|. The vector n has n·m = 1, and
x·n is the part of x·m that the other directions do not predict. Each prototype is w·B plus as much of m as makes its
product with n the offset L. So it has both features ±B_k + (c_k/L)·n, with strengths c_k ± w_k. An input has one of
the two, and their sum is x·W + Σ c_k·|x·B_k|. The features c_k·(±B_k − (c_k/L)·n), which no prototype has, take that
second term away again. What is left of the error falls as (x·n)/L.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tversky_kernels.matching.agreement import Keep, relative_error
from tversky_kernels.matching.start import Start, trial_rows

# c over the largest |w|, so that rounding and the first steps of training change no prototype's set.
MARGIN = 1.1
# The offsets to try, as multiples of the typical c. A larger one is more exact, and more sensitive in training.
# Below 16, a head that was untrained learns worse than a fresh one.
OFFSETS = [4**power for power in range(2, 10)]
# The smallest is taken whose error is within this factor of the least, or is as good as none.
NEAR_BEST, NEGLIGIBLE = 1.5, 1e-3
# A step in a feature moves its strengths L times as far. Features are long enough to hold L/(length·c) at this.
LEVERAGE = 64
# An eigenvalue below this share of the mean is zero.
NULL = 1e-10


@dataclass(frozen=True)
class Frame:
    basis: Tensor  # B [r, d]
    readout: Tensor  # [d, r]: w = W·readout
    spent: Tensor  # m
    residual: Tensor  # n

    @classmethod
    def of(cls, gram: Tensor, moment: Tensor, rank: int) -> "Frame":
        """The `rank` directions that lose least, for WᵀW and the inputs' second moment."""
        precision = torch.linalg.inv(moment)
        spent = _cheapest_direction(gram, moment, precision, rank)
        residual = precision @ spent / (spent @ precision @ spent)
        basis = _principal(_normal_to(spent), moment)
        if rank < len(basis):
            whitened = basis / (basis @ moment * basis).sum(1, keepdim=True).sqrt()
            carried = whitened @ moment
            best = torch.linalg.eigh(carried @ gram @ carried.T).eigenvectors.flip(1)[:, :rank]
            basis = _principal(torch.linalg.qr(whitened.T @ best).Q.T, moment)
        return cls(basis, torch.linalg.solve(basis @ moment @ basis.T, basis @ moment).T, spent, residual)

    @property
    def survives_rounding(self) -> bool:
        """On one coordinate the offset is stored apart from w. Otherwise its rounding swamps w in 16 bits."""
        return int(self.spent.count_nonzero()) == 1


def rank_of(gram: Tensor) -> int:
    eigenvalues = torch.linalg.eigvalsh(gram)
    return int((eigenvalues > NULL * eigenvalues.mean()).sum())


def _cheapest_direction(gram: Tensor, moment: Tensor, precision: Tensor, rank: int) -> Tensor:
    losses = gram.diag() / precision.diag()
    if losses.min() > NEGLIGIBLE**2 * (gram * moment).sum() and rank_of(gram) <= rank:
        return torch.linalg.eigh(gram).eigenvectors[:, 0]
    # Among coordinates that W ignores, the best predicted one.
    losses += NEGLIGIBLE * gram.diag().mean() / precision.diag()
    return torch.nn.functional.one_hot(losses.argmin(), len(gram)).to(gram)


def _normal_to(unit: Tensor) -> Tensor:
    """Orthonormal rows, from the reflection that takes `unit` to its nearest axis. They are exact for an axis."""
    index = int(unit.abs().argmax())
    mirror = unit.clone()
    mirror[index] += unit[index].sign()
    rows = torch.eye(len(unit)).to(unit) - torch.outer(mirror, mirror) * (2 / (mirror @ mirror))
    return torch.cat([rows[:index], rows[index + 1 :]])


def _principal(basis: Tensor, moment: Tensor) -> Tensor:
    """The same span, turned so that the inputs' coordinates are uncorrelated. That makes Σ |x·B_k| small."""
    return torch.linalg.eigh(basis @ moment @ basis.T).eigenvectors.T @ basis


def offset_start(weight: Tensor, frame: Frame, x: Tensor, keep: Keep, scale: float, dtype: torch.dtype) -> Start:
    """The offset is chosen by trial on the inputs x, for parameters of `dtype`. `weight` has x's dtype."""
    w = weight @ frame.readout.to(weight)
    # The floor leaves untrained weights room to grow.
    bounds = (MARGIN * w.abs().amax(0)).clamp(min=weight.shape[1] ** -0.5)
    wanted = x @ trial_rows(weight).T
    dtypes = {dtype, torch.bfloat16} if frame.survives_rounding else {dtype}
    errors = []
    for multiple in OFFSETS:
        trial = _build(trial_rows(w), bounds, frame, multiple, keep, scale)
        errors.append([relative_error(trial.scores(x, stored_as), wanted, keep) for stored_as in dtypes])
    table = torch.tensor(errors)
    excess = (table / (NEAR_BEST * table.amin(0)).clamp(min=NEGLIGIBLE)).amax(1).clamp(min=1)
    return _build(w, bounds, frame, OFFSETS[excess.argmin()], keep, scale)


def _build(w: Tensor, bounds: Tensor, frame: Frame, multiple: int, keep: Keep, scale: float) -> Start:
    basis, spent, residual = (part.to(w) for part in (frame.basis, frame.spent, frame.residual))
    typical = bounds.median().item()
    # Midway between two powers of two, so that in 16 bits every prototype rounds to the same offset.
    offset = 1.5 * _power_of_two(multiple * typical / 1.5)

    # θ makes up for longer features, down to a size that a step of training does not swamp. The scale cannot:
    # it is not among the weights, so a checkpoint would fit only a head that was matched on the same inputs.
    wanted_length = max(scale**-0.5, multiple / LEVERAGE)
    theta = _power_of_two(max(1 / (scale * wanted_length**2), len(spent) ** -0.5))
    length = (theta * scale) ** -0.5
    alpha = _power_of_two(theta * length * typical)

    pairs, bounds = torch.cat([basis, -basis]), bounds.repeat(2)[:, None]
    tilt = bounds / offset * residual
    features = length * (pairs + tilt)
    if keep == "logits":
        features = torch.cat([features, bounds / (scale * alpha) * (pairs - tilt)])
    prototypes = (w @ basis).addr_(offset - w @ (basis @ residual), spent)
    return Start(prototypes, features, theta=theta, alpha=alpha, scale=scale)


def _power_of_two(value: float) -> float:
    """The nearest one, which every dtype holds exactly."""
    return 2.0 ** round(math.log2(value))
