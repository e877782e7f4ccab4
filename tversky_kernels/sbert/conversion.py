"""Converting a `SentenceTransformer`."""

from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from torch import Tensor, nn

from tversky_kernels.layers import TverskySimilarity
from tversky_kernels.sbert.vectors import TverskyVectors


def convert(model: SentenceTransformer, /, num_features: int, **layer_options: Any) -> SentenceTransformer:
    """Make the model score by a new, untrained `TverskySimilarity`, in place, and return the model.

    The layer is `model[-1].layer`, and takes the other keywords. Unless they name an `init`, its features start as
    orthonormal bases and their negatives.
    """
    if not isinstance(model, SentenceTransformer):
        raise TypeError(f"model must be a SentenceTransformer; got {type(model).__name__}")
    if any(isinstance(module, TverskyVectors) for module in model):
        raise ValueError("this model is already converted")
    width = model.get_embedding_dimension()
    if width is None:
        raise ValueError("no module of this model has get_embedding_dimension, so the layer's width is unknown")
    placement: dict[str, Any] = {"device": model.device, "dtype": model.dtype}
    layer = TverskySimilarity(width, num_features, **placement | layer_options)
    if "init" not in layer_options:
        layer.features.detach().copy_(opposed_bases(num_features, width))
    vectors = TverskyVectors(layer)
    # This checks the model, so it comes first: a refused one stays as it was.
    vectors.on_model_ready(model)
    model.append(vectors.train(model.training))
    # `save` would copy the original's card, which describes cosine and `encode`.
    model._model_card_text = None
    return model


def opposed_bases(count: int, width: int) -> Tensor:
    """Rows [count, width]. Independent draws weigh directions unevenly, which blurs a pretrained model's ranking."""
    bases = [nn.init.orthogonal_(torch.empty(min(count, width), width)) for _ in range(0, count, 2 * width)]
    return torch.cat([sign * basis for basis in bases for sign in (1, -1)])[:count]
