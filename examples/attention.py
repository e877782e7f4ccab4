"""Attention that scores by Tversky similarity, through PyTorch's fused kernel, which never holds the scores.

    python examples/attention.py

It learns to look up the value that was stored with a key.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import tversky_kernels as tk

SYMBOLS, STORED, WIDTH = 16, 8, 32


def tversky_attention(layer, queries, keys, values, **options):
    """softmax(layer(queries, keys)) @ values, for tensors [batch, heads, tokens, width]."""
    queries, keys = layer.query_vectors(queries), layer.target_vectors(keys)
    # The flash kernel wants one width for all three, and on a GPU a multiple of 8. Zeros change no product.
    width = -(-max(keys.shape[-1], values.shape[-1]) // 8) * 8
    padded = (F.pad(part, (0, width - part.shape[-1])) for part in (queries, keys, values))
    # The layer's scale is already in its query vectors.
    return F.scaled_dot_product_attention(*padded, scale=1.0, **options)[..., : values.shape[-1]]


class TverskyAttention(nn.Module):
    """Causal self-attention whose heads share one feature bank."""

    def __init__(self, width, heads, num_features):
        super().__init__()
        self.heads, self.inputs, self.output = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.similarity = tk.TverskySimilarity(width // heads, num_features)

    def forward(self, x):
        queries, keys, values = self.inputs(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = tversky_attention(self.similarity, queries, keys, values, is_causal=True)
        return self.output(mixed.transpose(1, 2).flatten(2))


def lookups(count):
    """Sequences of (key, value) tokens, the last of which repeats a key with no value; and that key's value."""
    keys, values = torch.rand(count, SYMBOLS).argsort()[:, :STORED], torch.randint(SYMBOLS, (count, STORED))
    stored = torch.cat([F.one_hot(keys, SYMBOLS), F.one_hot(values, SYMBOLS)], -1).float()
    asked = torch.arange(count), torch.randint(STORED, (count,))
    question = F.pad(F.one_hot(keys[asked], SYMBOLS), (0, SYMBOLS))
    return torch.cat([stored, question[:, None]], 1), values[asked]


def main(argv=None):
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args(argv)
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(2 * SYMBOLS, WIDTH),
        nn.LayerNorm(WIDTH),
        TverskyAttention(WIDTH, heads=2, num_features=32),
        nn.Linear(WIDTH, SYMBOLS),
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    # With the kernel forced, a call that it cannot take raises, where it would have built the scores.
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        for _ in range(200):
            x, answers = lookups(64)
            optimizer.zero_grad()
            F.cross_entropy(model(x)[:, -1], answers).backward()
            optimizer.step()
        x, answers = lookups(1000)
        accuracy = (model(x)[:, -1].argmax(1) == answers).float().mean().item()
    print(f"{accuracy:.1%} of 1,000 new look-ups are right")
    return accuracy


if __name__ == "__main__":
    main()
