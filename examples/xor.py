"""XOR by one `TverskyProjection`, which no `nn.Linear` can do: built by hand, and learned from 20 seeds.

python examples/xor.py
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib import pyplot

import tversky_kernels as tk

BITS = torch.tensor([[0.0, 0.0], [0.0, 1.0], [1.0, 0.0], [1.0, 1.0]])
XOR = torch.tensor([0, 1, 1, 0])
INPUTS = {"0/1": BITS, "±1": 2 * BITS - 1}
VARIANTS = [{}, {"betas": (0.9, 0.999)}, {"straight_through": False}]


def by_hand():
    """(0, 0) and (1, 1) have no feature, as prototype 0 has none. The other two each share one with prototype 1."""
    layer = tk.TverskyProjection(2, 2, 2, theta=1, alpha=1, beta=1, scale=1)
    with torch.no_grad():
        layer.features.copy_(torch.tensor([[0.5, -1.0], [-1.0, 0.5]]))
        layer.weight.copy_(torch.tensor([[0.5, 0.5], [-0.5, -0.5]]))
    return layer


def learn(x, seed, betas=(0.9, 0.95), **options):
    """A layer with 16 features, and whether it came to give every right answer a probability above 0.9."""
    torch.manual_seed(seed)
    layer = tk.TverskyProjection(2, 2, 16, **options)
    optimizer = torch.optim.Adam(layer.parameters(), 0.2, betas)
    for _ in range(3000):
        losses = F.cross_entropy(layer(x), XOR, reduction="none")
        if (-losses).exp().min() > 0.9:
            return layer, True
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()
    return layer, False


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--figures", type=Path, default=Path(), help="the folder for xor.png")
    parser.add_argument("--quick", action="store_true", help="two seeds of the first variant")
    args = parser.parse_args(argv)
    seeds, variants = (range(2), VARIANTS[:1]) if args.quick else (range(20), VARIANTS)

    figure, axes = pyplot.subplots(1, 3, figsize=(10, 2.8), layout="constrained")
    tk.explain.plot_regions(by_hand(), BITS, XOR, title="by hand, K = 2", ax=axes[0])
    for ax, (name, x) in zip(axes[1:], INPUTS.items(), strict=True):
        for options in variants:
            solved = sum(learn(x, seed, **options)[1] for seed in seeds)
            print(f"{name:>3} inputs: {solved} of {len(seeds)} seeds converge {options or ''}")
        tk.explain.plot_regions(learn(x, 0)[0], x, XOR, title=f"learned from {name} inputs, K = 16", ax=ax)
    args.figures.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.figures / "xor.png", dpi=90)


if __name__ == "__main__":
    main()
