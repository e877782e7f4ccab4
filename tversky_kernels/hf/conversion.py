"""Converting a model."""

import copy
import logging
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel

from tversky_kernels.hf import heads
from tversky_kernels.hf.calibration import Batch, head_inputs, own_head_inputs
from tversky_kernels.hf.classes import config_class, model_class
from tversky_kernels.hf.config import FORMAT_VERSION, projection_paths
from tversky_kernels.hf.model import ConvertedModel, fresh_layers
from tversky_kernels.layers import TverskyProjection
from tversky_kernels.matching.agreement import Keep
from tversky_kernels.matching.linear import check_keep, match, other_model

Model = TypeVar("Model", bound=PreTrainedModel)

# A fresh layer has as many features as its input has dimensions, and at least these.
FEWEST_FRESH_FEATURES = 128

logger = logging.getLogger(__name__)


def convert(
    model: Model,
    /,
    num_features: int | None = None,
    *,
    calibration: Iterable[Batch] | Batch | None = None,
    head: str | None = None,
    keep: Keep | None = None,
    feed_forward: bool = False,
    share_features: bool = False,
    tie_prototypes: bool = False,
    **options: Any,
) -> Model:
    """Replace the model's linear head with a `TverskyProjection` that gives its outputs, in place; return the model.

    `calibration` holds batches of the model's keywords, and without it inputs are made up. `model.agreement` then says
    how close the two heads are. `head` is the head's path, if it is not found, and `keep` is that of `from_linear`.

    `feed_forward` replaces each block's feed-forward network too, and `share_features` gives all the new layers one
    bank. `tie_prototypes` makes the token embedding the head's prototypes. Other keywords go to every projection.
    The layers start fresh, and need training, with `feed_forward`, `tie_prototypes`, `init`, or other scalars or
    reductions, and on the meta device.
    """
    _check_model(model)
    path = heads.head_path(model, head)
    linear: Any = model.get_submodule(path)
    check_keep(keep := keep or heads.what_to_keep(model, linear))
    head_options = {"bias": linear.bias is not None} | options
    size = {"num_features": max(linear.in_features, FEWEST_FRESH_FEATURES) if num_features is None else num_features}
    recipe: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "base_module": type(model).__module__,
        "base_class": type(model).__name__,
        "head_path": path,
        "head": head_options | size,
        "blocks_path": heads.blocks_path(model) if feed_forward else None,
        "feed_forward": [options | size] * model.config.num_hidden_layers if feed_forward else [],
    }
    recipe["ties"] = _ties(model, recipe, share_features, tie_prototypes)

    # Everything that can fail comes before the first change, so that a refused model is as it was.
    agreement = None
    fresh = other_model(options) + ["feed_forward"] * feed_forward + ["tie_prototypes"] * tie_prototypes
    if fresh or linear.weight.is_meta:
        if calibration is not None:
            raise ValueError(f"calibration has no use: with {', '.join(fresh) or 'no weights'}, the head starts fresh")
        layers = fresh_layers(model, recipe)
    else:
        TverskyProjection(1, 1, **recipe["head"], device="meta")  # checks the options before the model is run
        inputs = own_head_inputs(model, linear) if calibration is None else head_inputs(model, linear, calibration)
        layer, agreement = match(linear, inputs, num_features, keep, head_options)
        layers = {path: layer}
        logger.info("%s is now a Tversky head of %d features: %s", path, layer.num_features, agreement)

    converted: Any = model
    converted.__class__ = model_class(converted.__class__)
    _own_config(converted).tversky = recipe
    converted._install(layers)
    converted._set_origin("")
    converted.agreement = agreement
    return model


def _check_model(model: PreTrainedModel) -> None:
    name = type(model).__name__
    if getattr(model, "peft_config", None):
        raise ValueError(f"this {name} has an adapter: merge it first, or convert the model before you add one")
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers model; got {name}. For any other, use from_linear on its head")
    if isinstance(model, ConvertedModel):
        raise ValueError(f"this {name} is already converted")


def _ties(model: nn.Module, recipe: dict[str, Any], share_features: bool, tie_prototypes: bool) -> dict[str, str]:
    head, *blocks = projection_paths(recipe)
    linear: Any = model.get_submodule(head)
    ties = {f"{block}.features": f"{head}.features" for block in blocks if share_features}
    if tie_prototypes:
        ties[f"{head}.weight"] = heads.embedding_name(model, linear)
    # Masked language models keep the head's bias under a second name.
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter is linear.bias and name != f"{head}.bias" and recipe["head"]["bias"]:
            ties[f"{head}.bias"] = name
    return ties


def _own_config(model: PreTrainedModel) -> Any:
    """Give the model a config of its own, since another model may have been built from the same object."""
    copies: dict[int, Any] = {}
    own: Any = copy.deepcopy(model.config, copies)
    own.__class__ = config_class(own.__class__)
    for module in model.modules():
        if id(config := getattr(module, "config", None)) in copies:
            module.config = copies[id(config)]
    return own
