"""Train a small convolutional encoder end to end on Fashion-MNIST with Tversky heads, beside `nn.Linear`.

    python examples/fashion_mnist.py /usr/share/datasets/fashion-mnist

The data is by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research (MIT licence).
Debian packages it as dataset-fashion-mnist.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib import pyplot
from torch import nn
from tqdm import tqdm

import tversky_kernels as tk

CLASSES = ["T-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot"]
WIDTH, FEATURES, BATCH = 128, 256, 128
READABLE_FEATURES = 32  # so few that a handful of them decide each prediction
# Each head's label smoothing, chosen on the validation images.
HEADS = {"nn.Linear": 0.0, "Tversky": 0.1, "Tversky, image prototypes": 0.0}


def read(folder, part):
    def values(kind, header):
        return torch.tensor(
            np.frombuffer(gzip.decompress((folder / f"{part}-{kind}-ubyte.gz").read_bytes())[header:], "u1")
        )

    return values("images-idx3", 16).view(-1, 1, 28, 28) / 255, values("labels-idx1", 8).long()


def build(name, x, y):
    encoder = nn.Sequential(
        *(nn.Conv2d(1, 16, 5, stride=2, padding=2), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, WIDTH), nn.GELU(), nn.LayerNorm(WIDTH)),
    ).to(memory_format=torch.channels_last)
    if name == "nn.Linear":
        return nn.Sequential(encoder, nn.Linear(WIDTH, len(CLASSES)))
    if name == "Tversky":
        return nn.Sequential(encoder, tk.TverskyProjection(WIDTH, len(CLASSES), FEATURES))
    means = torch.stack([x[y == label].mean(0) for label in range(len(CLASSES))])
    similarity = tk.TverskySimilarity(WIDTH, READABLE_FEATURES)
    for scalar in (similarity.theta, similarity.alpha, similarity.beta):
        scalar.requires_grad_(False)  # a free θ can fall to 0, and then what two images share counts for nothing
    return tk.explain.PrototypeClassifier(encoder, similarity, means)


def train(model, x, y, epochs, lr, name):
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(x)).split(BATCH)]
    optimizer = torch.optim.AdamW(model.parameters(), lr, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, total_steps=len(batches))
    for rows in tqdm(batches, desc=name, leave=False):
        optimizer.zero_grad()
        F.cross_entropy(model(x[rows]), y[rows], label_smoothing=HEADS[name]).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


@torch.no_grad()
def accuracy(model, x, y):
    return (torch.cat([model(part).argmax(1) for part in x.split(500)]) == y).float().mean().item()


def draw(model, image, x, folder):
    """The prototypes, and why `image` gets its class, with each feature's examples from the training images x."""
    folder.mkdir(parents=True, exist_ok=True)
    tk.explain.plot_prototypes(model.prototypes, CLASSES).savefig(folder / "fashion_prototypes.png", dpi=90)

    picture, bars = pyplot.figure(figsize=(11, 6.4), layout="constrained").subfigures(1, 2, width_ratios=(1, 6))
    best, second = model(image[None])[0].topk(2).indices.tolist()
    images = torch.stack([image, *model.prototypes[[best, second]]])
    names = ["input", f"{CLASSES[best]}\nprototype", f"{CLASSES[second]}\nprototype"]
    tk.explain.plot_prototypes(images, names, columns=1, figure=picture)
    examples = tk.explain.top_examples(model.similarity, map(model.encoder, x.split(500)), k=6)
    shares = model.explain(image[None], best, versus=second)[0]
    tk.explain.plot_shares(shares, top=7, class_names=CLASSES, examples=examples, data=x, ax=bars.add_subplot())
    pyplot.savefig(folder / "fashion_prediction.png", dpi=90)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="the folder that holds the four *-ubyte.gz files")
    parser.add_argument("--figures", type=Path, default=Path(), help="the folder for the two pictures")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--lr", type=float, default=0.01, help="the peak learning rate")
    parser.add_argument("--validate", action="store_true", help="hold out a sixth of the training images to report on")
    parser.add_argument("--quick", action="store_true", help="one seed and 2,000 images")
    args = parser.parse_args(argv)
    try:
        (x, y), (held_out_x, held_out_y) = read(args.folder, "train"), read(args.folder, "t10k")
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is missing")
    if args.validate:
        (x, held_out_x), (y, held_out_y) = x.split(len(x) * 5 // 6), y.split(len(y) * 5 // 6)
    if args.quick:
        x, y, args.seeds = x[:2000], y[:2000], 1

    results = {name: [] for name in HEADS}
    for name, runs in results.items():
        for seed in range(args.seeds):
            torch.manual_seed(seed)
            model = train(build(name, x, y), x, y, epochs=3, lr=args.lr, name=name)
            runs.append(100 * accuracy(model, held_out_x, held_out_y))
        print(f"{name:26} {np.mean(runs):.2f} ± {np.std(runs):.2f}%   ({', '.join(f'{run:.2f}' for run in runs)})")
    draw(model, held_out_x[0], x, args.figures)
    return results


if __name__ == "__main__":
    main()
