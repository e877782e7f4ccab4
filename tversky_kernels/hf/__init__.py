"""Tversky projections in `transformers` models. docs/language-models.md is the guide."""

from importlib.util import find_spec

if find_spec("transformers") is None:
    raise ModuleNotFoundError("tversky_kernels.hf needs transformers: install tversky-kernels[hf]", name="transformers")

from tversky_kernels.hf.conversion import convert, load
from tversky_kernels.hf.feed_forward import TverskyFeedForward

__all__ = ["TverskyFeedForward", "convert", "load"]
