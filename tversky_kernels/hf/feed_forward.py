"""What takes the place of a transformer block's feed-forward network."""

from typing import Any

from torch import Tensor, nn

from tversky_kernels.layers import TverskyProjection


class TverskyFeedForward(nn.Module):
    """A square projection, a norm and dropout. The norm removes the offset that a row's scores have in common.

    `gain` is the norm's starting weight. Keep it near the size of the residual stream, which the block adds to.
    """

    def __init__(self, width: int, num_features: int, *, gain: float, dropout: float, **options: Any) -> None:
        super().__init__()
        self.projection = TverskyProjection(width, width, num_features, **options)
        self.norm = nn.LayerNorm(width, device=self.projection.weight.device, dtype=self.projection.weight.dtype)
        self.dropout = nn.Dropout(dropout)
        self.gain = gain
        nn.init.constant_(self.norm.weight, gain)

    def reset_parameters(self) -> None:
        self.projection.reset_parameters()
        nn.init.constant_(self.norm.weight, self.gain)
        nn.init.zeros_(self.norm.bias)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.dropout(self.norm(self.projection(hidden_states)))
