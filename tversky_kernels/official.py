"""Loading checkpoints of the paper's authors' package, `tversky` 0.2.1. docs/moving-over.md has the table."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from tversky_kernels.core.options import check_choice
from tversky_kernels.layers import TverskyProjection, TverskySimilarity
from tversky_kernels.ops.inputs import check_tensor

# That package reduces after it has summed over the features, which the pooled forms do here.
INTERSECTIONS = {"product": "product", "mean": "mean"} | {
    name: f"pooled_{name}" for name in ("min", "max", "gmean", "softmin")
}
DIFFERENCES = {"ignorematch": "ignorematch", "substractmatch": "pooled_subtractmatch"}
MODELS: dict[str, dict[str, Any]] = {
    "contrast": {"model": "contrast"},
    "ratio": {"model": "ratio", "smoothing": 1.0, "signed": True},
}
BANK, PROTOTYPES = "feature_bank.weight", "prototypes.weight"
SCALARS = ("theta", "alpha", "beta")


def load_official(
    state_dict: Mapping[str, Tensor],
    *,
    similarity_model: str,
    normalize: bool,
    intersection_reduction: str = "product",
    difference_reduction: str = "ignorematch",
    prefix: str = "",
) -> TverskyProjection | TverskySimilarity:
    """A layer that holds a copy of the state: a projection if that has prototypes, else a similarity.

    Pass the settings that the layer was built with, since its state does not hold them.
    `prefix`, such as "head.", picks one layer out of the state of a whole model.
    """
    check_choice("similarity_model", similarity_model, MODELS)
    check_choice("intersection_reduction", intersection_reduction, INTERSECTIONS)
    check_choice("difference_reduction", difference_reduction, DIFFERENCES)
    theirs = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
    _check_state(theirs, prefix)

    options: dict[str, Any] = MODELS[similarity_model] | {
        "intersection": INTERSECTIONS[intersection_reduction],
        "difference": DIFFERENCES[difference_reduction],
        "normalize": normalize,
        "scale": 1.0,
        "straight_through": False,
        "device": "meta",
    }
    state = {"features": theirs[BANK]} | {name: theirs[name].reshape(1) for name in SCALARS}
    num_features, width = theirs[BANK].shape
    layer: TverskyProjection | TverskySimilarity
    if PROTOTYPES in theirs:
        state["weight"] = theirs[PROTOTYPES]
        layer = TverskyProjection(width, len(state["weight"]), num_features, **options)
    else:
        layer = TverskySimilarity(width, num_features, **options)
    layer.load_state_dict({name: value.detach().clone() for name, value in state.items()}, assign=True)
    if similarity_model == "ratio":
        # Their ratio ignores the θ that the checkpoint holds.
        layer.theta.requires_grad_(False).fill_(1)
    return layer


def _check_state(state: Mapping[str, Tensor], prefix: str) -> None:
    required = {BANK, *SCALARS}
    missing, unexpected = required - state.keys(), state.keys() - required - {PROTOTYPES}
    if missing or unexpected:
        raise ValueError(
            f"state_dict must hold one layer under the prefix {prefix!r}: "
            f"missing {sorted(missing)}, unexpected {sorted(unexpected)}"
        )
    for name, value in state.items():
        check_tensor(name, value)
        if name in SCALARS and value.numel() != 1:
            raise ValueError(f"{name} must have one element; got shape {list(value.shape)}")
        if name not in SCALARS and (value.dim() != 2 or value.shape[1:] != state[BANK].shape[1:]):
            raise ValueError(f"{name} must be a matrix, as wide as the bank; got shape {list(value.shape)}")
