"""Prototypes that live in the input space, where they can be looked at."""

import torch
from torch import Tensor, nn

from tversky_kernels.explain.shares import Shares, against_prototype
from tversky_kernels.layers import TverskySimilarity
from tversky_kernels.ops.inputs import check_tensor


class PrototypeClassifier(nn.Module):
    """Scores inputs [N, ...] against `prototypes` [M, ...], which are inputs too and pass through the same encoder.

    It keeps a copy of the prototypes, and trains it unless `learn=False`.
    """

    def __init__(
        self, encoder: nn.Module, similarity: TverskySimilarity, prototypes: Tensor, *, learn: bool = True
    ) -> None:
        super().__init__()
        if not isinstance(similarity, TverskySimilarity):
            raise TypeError(f"similarity must be a TverskySimilarity; got {type(similarity).__name__}")
        check_tensor("prototypes", prototypes)
        if learn and not prototypes.is_floating_point():
            raise TypeError(f"{prototypes.dtype} prototypes cannot be learned: pass floats, or learn=False")
        self.encoder, self.similarity = encoder, similarity
        self.prototypes = nn.Parameter(prototypes.detach().clone(), requires_grad=learn)

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The embeddings of x and of the prototypes, from one pass so that batch norms treat them alike."""
        if x.shape[1:] != self.prototypes.shape[1:]:
            raise ValueError(
                f"x must be a batch of inputs shaped {list(self.prototypes.shape[1:])}; got {list(x.shape)}"
            )
        embeddings = self.encoder(torch.cat([x, self.prototypes]))
        return embeddings[: x.shape[0]], embeddings[x.shape[0] :]

    def forward(self, x: Tensor) -> Tensor:
        return self.similarity(*self.encode(x))

    @torch.no_grad()
    def explain(self, x: Tensor, prototype: int | Tensor | None = None) -> Shares:
        """As `explain.prediction`, for a batch of inputs."""
        inputs, prototypes = self.encode(x)
        chosen = self.similarity(inputs, prototypes).argmax(-1) if prototype is None else prototype
        return against_prototype(self.similarity, inputs, prototypes, chosen)
