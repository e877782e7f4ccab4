"""Tversky similarity in `sentence-transformers` models. docs/encoders.md is the guide."""

from importlib.util import find_spec

if find_spec("sentence_transformers") is None:
    raise ModuleNotFoundError(
        "tversky_kernels.sbert needs sentence-transformers: install tversky-kernels[sbert]",
        name="sentence_transformers",
    )

from tversky_kernels.sbert.conversion import convert
from tversky_kernels.sbert.vectors import TverskyVectors

__all__ = ["TverskyVectors", "convert"]
