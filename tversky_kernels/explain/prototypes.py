"""Prototypes that live in the input space, where they can be looked at."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from tversky_kernels.explain.shares import Shares, against_prototype
from tversky_kernels.layers import RATIO_LOGIT_SCALE, TverskySimilarity
from tversky_kernels.ops.inputs import check_tensor


class PrototypeClassifier(nn.Module):
    """Scores inputs [N, ...] against `prototypes` [M, ...], which are inputs too and pass through the same encoder.

    It keeps a copy of the prototypes, and trains it unless `learn=False`. The logits are `scale` times the layer's
    scores. `scale=None` gives a ratio layer whose own scale is 1 that of a ratio projection, and is otherwise 1.
    """

    def __init__(
        self,
        encoder: nn.Module,
        similarity: TverskySimilarity,
        prototypes: Tensor,
        *,
        learn: bool = True,
        scale: float | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(similarity, TverskySimilarity):
            raise TypeError(f"similarity must be a TverskySimilarity; got {type(similarity).__name__}")
        check_tensor("prototypes", prototypes)
        if learn and not prototypes.is_floating_point():
            raise TypeError(f"{prototypes.dtype} prototypes cannot be learned: pass floats, or learn=False")
        self.encoder, self.similarity = encoder, similarity
        self.prototypes = nn.Parameter(prototypes.detach().clone(), requires_grad=learn)
        self._scale_is_default = scale is None and similarity.model == "ratio" and similarity.scale == 1
        self._keep_scale(RATIO_LOGIT_SCALE if self._scale_is_default else 1.0 if scale is None else scale)

    def _keep_scale(self, scale: float) -> None:
        self.scale = float(scale)
        self.register_state_dict_post_hook(_store_scale)
        self.register_load_state_dict_pre_hook(_restore_scale)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "scale" not in state:  # pickled by 0.1.0, whose logits were the layer's scores
            self._scale_is_default = False
            self._keep_scale(1.0)

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The embeddings of x and of the prototypes, from one pass so that batch norms treat them alike."""
        if x.shape[1:] != self.prototypes.shape[1:]:
            raise ValueError(
                f"x must be a batch of inputs shaped {list(self.prototypes.shape[1:])}; got {list(x.shape)}"
            )
        embeddings = self.encoder(torch.cat([x, self.prototypes]))
        return embeddings[: x.shape[0]], embeddings[x.shape[0] :]

    def forward(self, x: Tensor) -> Tensor:
        return self.scale * self.similarity(*self.encode(x))

    @torch.no_grad()
    def explain(
        self, x: Tensor, prototype: int | Tensor | None = None, *, versus: int | Tensor | None = None
    ) -> Shares:
        """As `explain.prediction`, for a batch of inputs."""
        inputs, prototypes = self.encode(x)
        chosen = (self.scale * self.similarity(inputs, prototypes)).argmax(-1) if prototype is None else prototype
        scale = self.scale * self.similarity.scale
        return against_prototype(self.similarity, inputs, prototypes, prototype=chosen, versus=versus, scale=scale)

    def extra_repr(self) -> str:
        return f"scale={self.scale}"


# Pickled classifiers name these two hooks.
def _store_scale(model: PrototypeClassifier, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    metadata["scale"] = model.scale


def _restore_scale(model: PrototypeClassifier, state: Any, prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    """The scale was trained with, so it is loaded as a parameter is."""
    if f"{prefix}prototypes" not in state:
        return
    if "version" in metadata:
        model.scale = metadata.get("scale", 1.0)  # 0.1.0 had none
    elif model._scale_is_default:
        warnings.warn(
            f"this state dict has no metadata to say what scale it was trained with, so it gets {model.scale:g}. "
            "Pass PrototypeClassifier that scale, or scale=1 if it was saved by tversky_kernels 0.1.0",
            stacklevel=2,
        )
