"""The class of a converted model: its own class with the conversion mixed in.

It keeps the original's name and module, by which `transformers` picks pipelines, losses and renamings of weights.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import cache, wraps
from typing import Any

import transformers
from transformers import PreTrainedModel

from tversky_kernels.hf.config import PREFIX, ConvertedConfig
from tversky_kernels.hf.language import ConvertedGenerator, FusedCausalLM, plain_backbone
from tversky_kernels.hf.model import ConvertedModel


@cache
def model_class(base: Any) -> Any:
    backbone = plain_backbone(base)
    mixin = FusedCausalLM if backbone else ConvertedGenerator if hasattr(base, "generate") else ConvertedModel
    members = {"forward": _with_signature_of(base.forward), "backbone_name": backbone}
    if base.config_class is not None:
        members["config_class"] = config_class(base.config_class)
    return _mixed(mixin, base, model_class, members)


@cache
def config_class(base: Any) -> Any:
    return base if issubclass(base, ConvertedConfig) else _mixed(ConvertedConfig, base, config_class, {})


def _mixed(mixin: type, base: type, builder: Callable[[type], Any], members: dict[str, Any]) -> Any:
    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        # pickle would look the class up by its name, and find the original.
        if type(self) is not mixed:
            return object.__reduce_ex__(self, protocol)  # type: ignore[return-value]
        return _empty, (builder, base), self.__getstate__()

    names = {"__module__": base.__module__, "__qualname__": PREFIX + base.__qualname__}
    mixed = type(base.__name__, (mixin, base), names | members | {"__reduce_ex__": reduce})
    return mixed


def _empty(builder: Callable[[type], Any], base: type) -> Any:
    return object.__new__(builder(base))


def _with_signature_of(original: Callable[..., Any]) -> Callable[..., Any]:
    """`Trainer` and `generate` read the signature of `forward` to decide what to pass."""
    _, *names = inspect.signature(original).parameters

    @wraps(original)
    def forward(self: Any, *args: Any, skip_logits: bool | None = None, **kwargs: Any) -> Any:
        self._check_ties()
        if self.backbone_name:
            inputs = dict(zip(names, args, strict=False), **kwargs)
            if self._fuses(inputs.get("labels"), skip_logits):
                return self._forward_fused(**inputs)
        return original(self, *args, **kwargs)

    return forward


def saved_class(recipe: dict[str, Any]) -> type[PreTrainedModel]:
    """The class that was converted. A checkpoint never makes this import a module."""
    module, name = recipe["base_module"], recipe["base_class"]
    if module.partition(".")[0] == "transformers":
        return getattr(transformers, name)
    for candidate in reversed(list(_subclasses(PreTrainedModel))):
        if (candidate.__module__, candidate.__name__) == (module, name) and not issubclass(candidate, ConvertedModel):
            return candidate
    raise ValueError(f"the checkpoint is of {module}.{name}, which is not imported: pass that class as model_class=")


def _subclasses(parent: Any) -> Iterator[Any]:
    for child in parent.__subclasses__():
        yield child
        yield from _subclasses(child)


def __getattr__(name: str) -> Any:
    """Pickles of format version 1 name their classes here."""
    if name.startswith(PREFIX) and (base := getattr(transformers, name.removeprefix(PREFIX), None)):
        return config_class(base) if name.endswith("Config") else model_class(base)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
