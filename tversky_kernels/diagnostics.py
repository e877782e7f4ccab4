"""A health report. Membership is a step, so a layer can stop learning while its loss still looks plausible."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tversky_kernels import functional
from tversky_kernels.layers import TverskyLayer, TverskyProjection

# The shares above which the report names a problem.
STUCK_LIMIT = 0.75
EMPTY_LIMIT = 0.05
TIE_LIMIT = 0.05
# Among fewer objects than this, chance alone leaves many features never or always on.
ENOUGH_OBJECTS = 16
# Two features are opposite at this cosine, or nearer to −1 where chance alone would give it.
OPPOSITE_COSINE = -0.9
CHANCE_OF_OPPOSITE = 0.01
# A feature with more opposites than this belongs to a bank that has collapsed onto one line.
MOST_OPPOSITES = 4
# Scores are taken for about this many pairs at a time.
PAIRS_AT_ONCE = 2**24


@dataclass(frozen=True, eq=False)
class Usage:
    """How some objects use the feature bank."""

    objects: int
    never_on: Tensor  # bool [K]: the features that no object has
    always_on: Tensor  # bool [K]: the features that every object has
    empty: Tensor  # bool [objects]: those with no feature
    density: float  # the share of the features that an object has, on average
    strength: float  # the root mean square of the projections

    @classmethod
    def of(cls, projections: Tensor) -> "Usage":
        on = projections > 0
        strength = projections.float().square().mean().sqrt().item()
        return cls(len(on), ~on.any(0), on.all(0), ~on.any(1), _share(on), strength)

    def problems(self, name: str, paired: Tensor | None = None) -> list[str]:
        """`paired` flags the features that tell objects apart even when they are never or always on."""
        fixed = self.never_on | self.always_on
        found, stuck, empty = [], _share(fixed if paired is None else fixed & ~paired), _share(self.empty)
        if self.objects >= ENOUGH_OBJECTS and stuck > STUCK_LIMIT:
            found.append(
                f"{stuck:.0%} of the features are never or always on in the {name}, so their sets hardly differ: "
                "centre them with a norm layer, or lower the learning rate"
            )
        if empty > EMPTY_LIMIT:
            found.append(f"{empty:.0%} of the {name} have no feature: use more features, or lower the learning rate")
        return found


@dataclass(frozen=True, eq=False)
class Health:
    """What `health` found. Print it, or log its fields. `problems` is empty for a healthy layer."""

    inputs: Usage
    targets: Usage  # the prototypes, or the second objects
    ties: Tensor  # bool [N]: the inputs whose best score is shared by several targets
    not_finite: Tensor  # bool [N]: the inputs with a NaN or infinite score
    paired: Tensor  # bool [K]: the features that have an opposite in the bank, as those of `from_linear` do

    @property
    def problems(self) -> list[str]:
        found = self.inputs.problems("inputs", self.paired) + self.targets.problems("targets", self.paired)
        if _share(self.ties) > TIE_LIMIT:
            found.append(f"{_share(self.ties):.0%} of the inputs tie for the best target, so its index decides")
        if self.not_finite.any():
            found.append(f"{int(self.not_finite.sum())} of the inputs have a NaN or infinite score")
        return found

    def __str__(self) -> str:
        lines = [f"{'':8}{'objects':>8}{'never on':>10}{'always on':>11}{'empty':>8}{'density':>9}{'strength':>10}"]
        for name, usage in (("inputs", self.inputs), ("targets", self.targets)):
            lines.append(
                f"{name:8}{usage.objects:8}{_share(usage.never_on):10.1%}{_share(usage.always_on):11.1%}"
                f"{_share(usage.empty):8.1%}{usage.density:9.1%}{usage.strength:10.3g}"
            )
        lines.append(f"ties for the best target: {_share(self.ties):.1%} of the inputs")
        if self.paired.any():
            lines.append(
                f"{_share(self.paired):.0%} of the features are in opposite pairs, as from_linear makes them: "
                "their strengths tell objects apart, even where their sets do not"
            )
        return "\n".join(lines + ([f"problem: {problem}" for problem in self.problems] or ["no problem found"]))


@torch.no_grad()
def health(layer: TverskyLayer, a: Tensor, b: Tensor | None = None) -> Health:
    """How the layer treats a batch of its inputs a [..., d], which should be a few hundred typical ones.

    A projection compares them with its prototypes, and a `TverskySimilarity` with b [..., d], by default a itself.
    """
    if not isinstance(layer, TverskyLayer):
        raise TypeError(f"layer must be a TverskyProjection or a TverskySimilarity; got {type(layer).__name__}")
    bias = None
    if isinstance(layer, TverskyProjection):
        if b is not None:
            raise TypeError("a TverskyProjection compares its inputs with its own prototypes, so it takes no b")
        b, bias = layer.weight, layer.bias
    inputs, targets = (layer.projections(x).reshape(-1, len(layer.features)) for x in (a, a if b is None else b))
    if not len(inputs) or not len(targets):
        raise ValueError("an empty batch says nothing of a layer's health")

    ties, not_finite, options = [], [], layer.options()
    options["normalize"] = False  # already done, before projecting
    for rows in inputs.split(max(1, PAIRS_AT_ONCE // len(targets))):
        scores = functional.similarity(rows, targets, None, *layer.scalars(), bias=bias, **options)
        ties.append((scores == scores.amax(1, keepdim=True)).sum(1) > 1)
        not_finite.append(~scores.isfinite().all(1))
    return Health(Usage.of(inputs), Usage.of(targets), torch.cat(ties), torch.cat(not_finite), _paired(layer.features))


def _paired(features: Tensor) -> Tensor:
    count, width = features.shape
    # About sin^(d − 1) of all directions lie within an angle of a given one.
    sine = (CHANCE_OF_OPPOSITE / count) ** (1 / max(width - 1, 1))
    limit = min(OPPOSITE_COSINE, -((1 - sine**2) ** 0.5)) - 1e-5  # so that rounding decides nothing
    units = F.normalize(features.float())
    opposites = torch.cat([(rows @ units.T < limit).sum(1) for rows in units.split(max(1, PAIRS_AT_ONCE // count))])
    return (opposites > 0) & (opposites <= MOST_OPPOSITES)


def _share(flags: Tensor) -> float:
    return int(flags.sum()) / flags.numel()
