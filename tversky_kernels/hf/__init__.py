"""Tversky projections in `transformers` models. docs/pretrained.md and docs/language-models.md are the guides."""

from importlib.util import find_spec

if find_spec("transformers") is None:
    raise ModuleNotFoundError("tversky_kernels.hf needs transformers: install tversky-kernels[hf]", name="transformers")

from tversky_kernels.hf.conversion import convert
from tversky_kernels.hf.feed_forward import TverskyFeedForward
from tversky_kernels.hf.loading import load

__all__ = ["TverskyFeedForward", "convert", "load"]
