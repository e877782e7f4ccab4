"""Converting a model, and loading a converted one."""

import copy
from os import PathLike
from typing import Any, TypeVar

import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from tversky_kernels.hf.classes import model_class
from tversky_kernels.hf.config import FORMAT_VERSION, recipe_of
from tversky_kernels.hf.layouts import Layout, layout_of
from tversky_kernels.hf.model import ConvertedModel, build_layers

Model = TypeVar("Model", bound=PreTrainedModel)


def convert(
    model: Model,
    /,
    num_features: int,
    *,
    feed_forward: bool = False,
    share_features: bool = False,
    tie_prototypes: bool = False,
    **options: Any,
) -> Model:
    """Replace the model's head with a new, untrained `TverskyProjection`, in place, and return the model.

    `feed_forward` replaces each block's feed-forward network too, and `share_features` gives all the new layers one
    bank. `tie_prototypes` makes the token embedding the head's prototypes. Other keywords go to every projection.
    The head has a bias if the old one had, unless `bias` says otherwise.
    """
    name, layout = type(model).__name__, _checked_layout(model)
    if feed_forward and layout.blocks is None:
        raise ValueError(f"feed_forward=True is for GPT-2 and the Llama family; in {name} only the head is replaced")
    if tie_prototypes and layout.embedding is None:
        raise ValueError(f"tie_prototypes=True needs a language model; the classes of {name} are not tokens")
    options["num_features"] = num_features
    recipe = {
        "format_version": FORMAT_VERSION,
        "base_class": name,
        "share_features": share_features,
        "head": {"bias": getattr(model.get_submodule(layout.head), "bias", None) is not None} | options,
        "feed_forward": [options] * model.config.num_hidden_layers if feed_forward else [],
    }
    # The layers check their options, so building them first leaves a refused model as it was.
    layers = build_layers(model, layout, recipe)

    model.__class__ = model_class(name)
    config = _own_config(model)
    config.tversky = recipe
    if layout.embedding is not None:
        config.tie_word_embeddings = tie_prototypes
    model._install(layers)  # type: ignore[operator]
    return model


def load(name_or_path: str | PathLike[str], **kwargs: Any) -> PreTrainedModel:
    """A converted model from what its `save_pretrained` wrote. The keywords are those of `from_pretrained`."""
    saved, _ = PreTrainedConfig.get_config_dict(name_or_path, **kwargs)
    if not saved:
        raise FileNotFoundError(f"{name_or_path} has no config.json")
    return model_class(recipe_of(saved)["base_class"]).from_pretrained(name_or_path, **kwargs)


def _checked_layout(model: PreTrainedModel) -> Layout:
    name = type(model).__name__
    if isinstance(model, ConvertedModel):
        raise ValueError(f"this {name} is already converted")
    layout = layout_of(name)
    if type(model) is not getattr(transformers, name):
        raise TypeError(f"{type(model).__module__}.{name} is not supported: it is not transformers' own {name}")
    return layout


def _own_config(model: PreTrainedModel) -> Any:
    """Give the model a config of its own, since another model may have been built from the same object."""
    shared, own = model.config, copy.deepcopy(model.config)
    own.__class__ = model.config_class  # type: ignore[assignment]
    for module in model.modules():
        if getattr(module, "config", None) is shared:
            module.config = own  # type: ignore[assignment]
    return own
