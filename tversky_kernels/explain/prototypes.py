"""Prototypes that live in the input space, where they can be looked at."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from tversky_kernels.core.torch_private import metadata_of
from tversky_kernels.explain.shares import Shares, against_prototype
from tversky_kernels.layers import RATIO_LOGIT_SCALE, TverskySimilarity
from tversky_kernels.ops.inputs import check_tensor

SCALE_ENTRY = "tversky_scale"  # in a state dict's metadata


class PrototypeClassifier(nn.Module):
    """Scores inputs [N, ...] against `prototypes` [M, ...], which are inputs too and pass through the same encoder.

    It keeps a copy of the prototypes, and trains it unless `learn=False`. The logits are `scale` times the layer's
    scores. `scale=None` gives a ratio layer whose own scale is 1 that of a ratio projection, and is otherwise 1,
    until a state dict brings the scale that it was trained with.
    """

    # What a classifier pickled by 0.1.0 has, whose logits were the layer's scores.
    scale, _scale_was_named = 1.0, False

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
        unscaled_ratio = similarity.model == "ratio" and similarity.scale == 1
        self.scale = float(scale) if scale is not None else RATIO_LOGIT_SCALE if unscaled_ratio else 1.0
        self._scale_was_named = scale is not None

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

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        metadata_of(destination, prefix)[SCALE_ENTRY] = self.scale

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: Any, strict: bool, missing: Any, unexpected: Any, errors: Any
    ) -> None:
        if f"{prefix}prototypes" in state:
            self._restore_scale(metadata, errors)
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)

    def _restore_scale(self, metadata: dict[str, Any], errors: list[str]) -> None:
        if "version" not in metadata:
            if not self._scale_was_named and self.scale != 1:
                warnings.warn(
                    f"this state dict has no metadata to say what scale it was trained with, so it gets {self.scale:g}."
                    " Pass PrototypeClassifier that scale, or scale=1 if it was saved by tversky_kernels 0.1.0",
                    stacklevel=2,
                )
            return
        saved = metadata.get(SCALE_ENTRY, 1.0)  # 0.1.0 had none
        if not self._scale_was_named:
            self.scale = saved
        elif saved != self.scale:
            errors.append(
                f"the classifier was saved with scale={saved!r} (here {self.scale!r}). Build it with that scale or "
                "with none; or to take the weights all the same, call load_state_dict(dict(state))"
            )

    def extra_repr(self) -> str:
        return f"scale={self.scale}"
