"""The class of a converted model: `TverskyGPT2LMHeadModel` is `GPT2LMHeadModel` with the conversion mixed in."""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import transformers

from tversky_kernels.hf.causal import ConvertedCausalLM
from tversky_kernels.hf.config import ConvertedConfig
from tversky_kernels.hf.layouts import LAYOUTS, layout_of
from tversky_kernels.hf.model import ConvertedModel

PREFIX = "Tversky"


@cache
def model_class(name: str) -> Any:
    layout = layout_of(name)
    base = getattr(transformers, name)
    members = {"__module__": __name__, "layout": layout, "config_class": config_class(base.config_class.__name__)}
    if layout.embedding is None:
        return type(PREFIX + name, (ConvertedModel, base), members)
    return type(PREFIX + name, (ConvertedCausalLM, base), members | {"forward": _with_signature_of(base.forward)})


@cache
def config_class(name: str) -> Any:
    # It keeps the original's short name, by which the auto classes find the backbone.
    members = {"__module__": __name__, "__qualname__": PREFIX + name}
    return type(name, (ConvertedConfig, getattr(transformers, name)), members)


def _with_signature_of(original: Callable[..., Any]) -> Callable[..., Any]:
    """`Trainer` and `generate` read the signature of `forward` to decide what to pass."""
    _, *names = inspect.signature(original).parameters

    @wraps(original)
    def forward(self: ConvertedCausalLM, *args: Any, **kwargs: Any) -> Any:
        return ConvertedCausalLM.forward(self, **dict(zip(names, args, strict=False)), **kwargs)

    return forward


def __getattr__(name: str) -> Any:
    """pickle looks a class up by its name, perhaps in a process that has not built it yet."""
    original = name.removeprefix(PREFIX)
    if name.startswith(PREFIX) and original in LAYOUTS:
        return model_class(original)
    if name.startswith(PREFIX) and original.endswith("Config"):
        return config_class(original)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
