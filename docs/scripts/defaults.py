"""The tables behind the layers' defaults in docs/choosing.md. It reads training and validation data only.

python -m docs.scripts.defaults /usr/share/wordnet
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import tversky_kernels as tk
from examples import digits, wordnet

SEEDS = range(3)
OPTIMIZERS = (lambda p: torch.optim.Adam(p, 1e-3), lambda p: torch.optim.SGD(p, 0.05, momentum=0.9))


def head(num_features, **options):
    return tk.TverskyProjection(64, 10, num_features, **options)


def redrawn(layer, name, std):
    nn.init.normal_(getattr(layer, name), std=std)
    return layer


HEADS = {
    "`nn.Linear`": lambda: nn.Linear(64, 10),
    "**contrast, K = 128**": lambda: head(128),
    "… `straight_through=False`": lambda: head(128, straight_through=False),
    '… `init="uniform", scale=1`': lambda: head(128, init="uniform", scale=1),
    '… `intersection="min"`': lambda: head(128, intersection="min"),
    '… `intersection="gmean"`': lambda: head(128, intersection="gmean"),
    '… `difference="subtractmatch"`': lambda: head(128, difference="subtractmatch"),
    "**contrast, K = 16**": lambda: head(16),
    "**contrast, K = 2,048**": lambda: head(2048),
    "… features of std d^−½": lambda: redrawn(head(2048), "features", 64**-0.5),
    "**ratio, K = 128**": lambda: head(128, model="ratio"),
    "… prototypes of std d^−¼": lambda: redrawn(head(128, model="ratio"), "weight", 64**-0.25),
}
SIMILARITIES = {
    "**α = 1, β = ¼, straight-through**": {},
    "α = 1, β = ¼, exact gradient": {"straight_through": False},
    "α = β = ½, straight-through": {"alpha": 0.5, "beta": 0.5},
    "α = β = ½, exact gradient": {"alpha": 0.5, "beta": 0.5, "straight_through": False},
}


def descend(optimizer, loss_of, rows, steps):
    for batch in torch.randint(rows, (steps, 64)):
        optimizer.zero_grad()
        loss_of(batch).backward()
        optimizer.step()


def head_run(make_head, make_optimizer, x, y, held_out=400):
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64), make_head())
    start = F.cross_entropy(model(x), y).item()
    descend(make_optimizer(model.parameters()), lambda i: F.cross_entropy(model(x[i]), y[i]), len(x) - held_out, 600)
    return start, 100 * (model(x[-held_out:]).argmax(1) == y[-held_out:]).float().mean().item()


def direction_run(options, x, train, validation_x, validation):
    layer = tk.TverskySimilarity(x.shape[1], 256, **options)

    def loss_of(batch):
        a, b = x[train.rows[batch].T]
        return F.softplus(layer.paired(b, a) - layer.paired(a, b)).mean()

    descend(OPTIMIZERS[0](layer.parameters()), loss_of, len(train.rows), 1500)
    return 100 * wordnet.direction_accuracy(layer, validation_x, validation)


def over_seeds(run, *args):
    return torch.tensor([(torch.manual_seed(seed), run(*args))[1] for seed in SEEDS])


def spread(values):
    return f"{values.mean():.1f} ± {values.std(correction=0):.1f}"


def main(folder):
    x, _, y, _ = digits.read_digits()
    for name, make_head in HEADS.items():
        adam, sgd = (over_seeds(head_run, make_head, optimizer, x, y) for optimizer in OPTIMIZERS)
        print(f"| {name} | {adam[:, 0].mean():.2f} | {spread(adam[:, 1])} | {spread(sgd[:, 1])} |")

    train, validation, _ = wordnet.read_splits(folder)
    encoder = wordnet.Encoder(wordnet.ENCODER, bfloat16=True)
    with torch.no_grad():
        unit = encoder(train.terms), encoder(validation.terms)
    scalings = unit, [F.layer_norm(part, part.shape[1:]) for part in unit]
    for name, options in SIMILARITIES.items():
        cells = (spread(over_seeds(direction_run, options, x, train, held, validation)) for x, held in scalings)
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
