"""`from_linear`: checking its arguments, choosing the construction, and measuring the result."""

import warnings
from typing import Any, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tversky_kernels.layers import TverskyProjection
from tversky_kernels.matching.agreement import Agreement, Keep, centre, relative_error
from tversky_kernels.matching.offsets import NULL, Frame, offset_start, rank_of
from tversky_kernels.matching.signs import signed_start
from tversky_kernels.matching.start import Start, trial_rows

FEATURES_PER_DIRECTION = {"logits": 4, "softmax": 2}
# The options under which a score can be linear. The match sets the scalars and draws the parameters itself.
LINEAR_OPTIONS = {"intersection": "product", "difference": "ignorematch", "model": "contrast", "normalize": False}
OWN_OPTIONS = ("init", "theta", "alpha", "beta")
LARGE_ERROR = 0.05
LARGE_ERROR_IN_BFLOAT16 = 0.25
# One input in this many is kept out of the fit, to measure it.
HELD_OUT_EVERY, MOST_HELD_OUT = 8, 256
ROWS_AT_ONCE = 4096
FAINT = 1e-6


def from_linear(
    linear: nn.Linear,
    inputs: Tensor | None = None,
    num_features: int | None = None,
    *,
    keep: Keep = "logits",
    **layer_options: Any,
) -> TverskyProjection:
    """A `TverskyProjection` that gives `linear`'s outputs, with no training. It warns if it cannot match them closely.

    `inputs` [..., d] are samples of what the layer sees. They are needed when it has more outputs than inputs.
    `num_features=None` takes as many as the match needs. `keep="softmax"` takes half as many, and lets each row of
    outputs move by a constant. Other keywords go to the layer.
    """
    return match(linear, inputs, num_features, keep, layer_options)[0]


def other_model(options: dict[str, Any]) -> list[str]:
    """The names of the options that ask for something other than a linear layer's outputs."""
    return [name for name, value in options.items() if name in OWN_OPTIONS or LINEAR_OPTIONS.get(name, value) != value]


def check_keep(keep: str) -> None:
    if keep not in get_args(Keep):
        raise ValueError(f"keep must be 'logits' or 'softmax'; got {keep!r}")


@torch.no_grad()
def match(
    linear: nn.Linear, inputs: Tensor | None, num_features: int | None, keep: Keep, options: dict[str, Any]
) -> tuple[TverskyProjection, Agreement]:
    _check(linear, inputs, keep, options)
    with torch.autocast(linear.weight.device.type, enabled=False):
        layer, x = _fit(linear, inputs, num_features, keep, options)
        return layer.train(linear.training), _measure(layer, linear, x, keep)


def _check(linear: nn.Linear, inputs: Tensor | None, keep: Keep, options: dict[str, Any]) -> None:
    if not isinstance(linear, nn.Linear):
        raise TypeError(f"linear must be an nn.Linear; got {type(linear).__name__}")
    check_keep(keep)
    if keep == "softmax" and linear.out_features == 1:
        raise ValueError("keep='softmax' keeps nothing of a single output: use keep='logits'")
    if names := other_model(options):
        raise ValueError(f"a layer with its own {', '.join(names)} cannot match a linear one: use TverskyProjection")
    if (scale := options.get("scale")) is not None and not scale > 0:
        raise ValueError(f"scale must be positive; got {scale}")
    if linear.weight.is_meta:
        raise ValueError("linear is on the meta device, so it has no weights to match")
    if not linear.weight.is_floating_point() or not linear.weight.isfinite().all():
        raise ValueError("linear's weight must hold finite floating-point numbers")
    if inputs is None:
        return
    if not isinstance(inputs, Tensor):
        raise TypeError(f"inputs must be a tensor of samples [rows, in_features]; got {type(inputs).__name__}")
    if inputs.shape[-1:] != (linear.in_features,) or not inputs.numel():
        raise ValueError(f"inputs must be [rows, {linear.in_features}] with rows ≥ 1; got {list(inputs.shape)}")
    if not inputs.isfinite().all():
        raise ValueError("inputs hold a NaN or an infinity")


def _fit(
    linear: nn.Linear, inputs: Tensor | None, num_features: int | None, keep: Keep, options: dict[str, Any]
) -> tuple[TverskyProjection, Tensor]:
    """The layer, and inputs to measure it on."""
    classes, width = linear.weight.shape
    # The fit is in float64, which only these two devices have.
    device = linear.weight.device if linear.weight.is_cuda else torch.device("cpu")
    weight = linear.weight.to(device, torch.promote_types(linear.weight.dtype, torch.float32))
    random = torch.Generator().manual_seed(0)
    if inputs is None:
        fitted, held_out = None, torch.randn(MOST_HELD_OUT, width, generator=random, device="cpu").to(weight)
    else:
        fitted, held_out = _split(inputs.reshape(-1, width).to(weight), random)

    def new_layer(directions: int) -> TverskyProjection:
        size = FEATURES_PER_DIRECTION[keep] * directions if num_features is None else num_features
        like: dict[str, Any] = {
            "bias": linear.bias is not None,
            "device": linear.weight.device,
            "dtype": linear.weight.dtype,
        }
        return TverskyProjection(width, classes, size, **like | options)

    if classes <= width and weight.any() and (num_features is None or num_features >= 2 * classes):
        layer = new_layer(classes)
        start = signed_start(weight.double(), min(layer.num_features // 2, 2 * classes), layer.scale)
    else:
        weight = centre(weight, 0) if keep == "softmax" else weight
        gram = _gram(weight)
        rank = rank_of(gram)
        if fitted is None and rank == width:
            raise ValueError(
                f"the {classes} outputs use all {width} directions of the input, and the match spends one: "
                "pass inputs, samples of what the layer sees, to show which matters least"
            )
        layer = new_layer(max(1, min(rank or classes, width - 1)))
        if kept := min(layer.num_features // FEATURES_PER_DIRECTION[keep], width - 1, rank):
            moment = torch.eye(width).to(gram) if fitted is None else _second_moment(fitted)
            start = offset_start(weight, Frame.of(gram, moment, kept), held_out, keep, layer.scale, layer.weight.dtype)
        else:
            start = Start(_faint(layer.weight), layer.features, theta=1.0, alpha=0.0, scale=layer.scale)
    _fill(layer, start, linear.bias, random)
    return layer, held_out


def _split(inputs: Tensor, random: torch.Generator) -> tuple[Tensor, Tensor]:
    held_out = min(len(inputs) // HELD_OUT_EVERY, MOST_HELD_OUT)
    if not held_out:
        return inputs, inputs
    order = torch.randperm(len(inputs), generator=random, device="cpu")
    return inputs[order[held_out:]], inputs[order[:held_out]]


def _gram(rows: Tensor) -> Tensor:
    total = rows.new_zeros(rows.shape[1], rows.shape[1], dtype=torch.float64)
    for block in map(Tensor.double, rows.split(ROWS_AT_ONCE)):
        total.addmm_(block.T, block)
    return total


def _second_moment(inputs: Tensor) -> Tensor:
    """Fewer rows than dimensions miss directions that other inputs use, so those are given a share too."""
    rows, width = inputs.shape
    moment = _gram(inputs) / rows
    moment.diagonal().add_((moment.diag().mean().item() or 1.0) * max(1 - rows / width, NULL))
    return moment


def _faint(values: Tensor) -> Tensor:
    """Too small to move an output. Unlike zeros, they have sets of features, so they get gradients."""
    return values * max(FAINT * values.shape[1] ** -0.5, torch.finfo(values.dtype).tiny)


def _fill(layer: TverskyProjection, start: Start, bias: Tensor | None, random: torch.Generator) -> None:
    spare = torch.randn(layer.num_features - len(start.features), layer.in_features, generator=random, device="cpu")
    # Apart from what the prototypes have in common, or all of them would have the same spare features.
    common = F.normalize(start.prototypes.mean(0).to(spare), dim=0)
    spare = _faint((spare - torch.outer(spare @ common, common)).to(layer.features))
    layer.features.copy_(torch.cat([start.features, spare.to(start.features)]))
    layer.weight.copy_(start.prototypes)
    layer.theta.fill_(start.theta)
    layer.alpha.fill_(start.alpha)
    layer.beta.zero_()
    if layer.bias is not None and bias is not None:
        layer.bias.copy_(bias)


def _measure(layer: TverskyProjection, linear: nn.Linear, x: Tensor, keep: Keep) -> Agreement:
    bias = None if linear.bias is None else linear.bias.to(x)
    old = F.linear(x, linear.weight.to(x), bias)
    agreement = Agreement.of(layer(x.to(layer.weight)).to(x), old, keep)
    own_rounding = relative_error(old.to(layer.weight.dtype).to(x), old, keep)
    if agreement.error > LARGE_ERROR + 2 * own_rounding:
        warnings.warn(
            f"the Tversky layer does not match the linear one: {agreement}. "
            "Leave num_features unset, give more samples of the inputs, or train it",
            stacklevel=5,
        )
    elif (error := _error_in_bfloat16(layer, x, keep)) > LARGE_ERROR_IN_BFLOAT16:
        warnings.warn(
            f"the Tversky layer matches the linear one in {layer.weight.dtype}, but in bfloat16 its error is "
            f"{error:.0%}, because the weight's rows depend on each other: do not cast it or run it under autocast",
            stacklevel=5,
        )
    return agreement


def _error_in_bfloat16(layer: TverskyProjection, x: Tensor, keep: Keep) -> float:
    theta, alpha, _ = map(float, layer.scalars())
    start = Start(trial_rows(layer.weight).to(x), layer.features.to(x), theta=theta, alpha=alpha, scale=layer.scale)
    return relative_error(start.scores(x, torch.bfloat16), start.scores(x, x.dtype), keep)
