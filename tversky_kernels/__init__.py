"""Tversky similarity for PyTorch: what two objects share, weighed against what each has alone."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from tversky_kernels.backends import backend_for
from tversky_kernels.backends.choice import use_backend
from tversky_kernels.core.values import TopK
from tversky_kernels.diagnostics import health
from tversky_kernels.functional import (
    Measures,
    cross_entropy,
    measures,
    paired_similarity,
    prepare,
    query_vectors,
    salience,
    similarity,
    target_vectors,
    topk,
)
from tversky_kernels.layers import TverskyProjection, TverskySimilarity
from tversky_kernels.matching import from_linear
from tversky_kernels.official import load_official
from tversky_kernels.prepared import Prepared
from tversky_kernels.storage import concat, load, save

if TYPE_CHECKING:
    from tversky_kernels import binary as binary
    from tversky_kernels import explain as explain
    from tversky_kernels import hf as hf
    from tversky_kernels import sbert as sbert

__version__ = "0.2.0"
__all__ = [
    "Measures",
    "Prepared",
    "TopK",
    "TverskyProjection",
    "TverskySimilarity",
    "backend_for",
    "concat",
    "cross_entropy",
    "from_linear",
    "health",
    "load",
    "load_official",
    "measures",
    "paired_similarity",
    "prepare",
    "query_vectors",
    "salience",
    "save",
    "similarity",
    "target_vectors",
    "topk",
    "use_backend",
]

# Imported on first use, and left out of `__all__`, so that nothing needs an extra before it is asked for.
_SUBPACKAGES = ("binary", "explain", "hf", "sbert")


def __getattr__(name: str) -> ModuleType:
    if name not in _SUBPACKAGES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
