"""Train an encoder with a Tversky head on scikit-learn's digits, beside the same encoder with `nn.Linear`.

    python examples/digits.py

The data is the UCI set of handwritten digits, by E. Alpaydin and C. Kaynak (CC BY 4.0).
"""

import argparse
import copy
import statistics
import time

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from tqdm import trange

import tversky_kernels as tk

WIDTH, FEATURES, BATCH = 128, 512, 128


class PlainHead(nn.Module):
    """A `TverskyProjection`'s scores and straight-through gradient in plain PyTorch, as three matrix products."""

    def __init__(self, head):
        super().__init__()
        self.head = head

    def activate(self, x):
        projections = F.linear(x, self.head.features)
        absent = (projections <= 0).to(x.dtype)
        if self.head.straight_through:
            temperature = projections.detach().square().mean(-1, keepdim=True).sqrt() / 2
            soft = torch.sigmoid(projections / temperature)
            absent = absent + (soft.detach() - soft)
        return projections.relu(), absent

    def forward(self, x):
        (a, a_lacks), (b, b_lacks) = self.activate(x), self.activate(self.head.weight)
        theta, alpha, beta = self.head.scalars()
        return self.head.scale * (theta * (a @ b.T) - alpha * (a @ b_lacks.T) - beta * (a_lacks @ b.T))


def read_digits():
    """Training images, test images, training labels and test labels."""
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split((images / 16).astype("float32"), labels, test_size=0.25, random_state=0, stratify=labels)
    return [torch.from_numpy(part) for part in parts]


def classifier(make_head):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, WIDTH), nn.GELU(), nn.LayerNorm(WIDTH), make_head())


def step(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y, label_smoothing=0.1)
    loss.backward()
    optimizer.step()
    return loss.detach()


def train(model, x, y, epochs, name):
    optimizer = torch.optim.Adam(model.parameters(), 3e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in trange(epochs, desc=name, unit="epoch"):
        for rows in torch.randperm(len(x)).split(BATCH):
            step(model, optimizer, x[rows], y[rows])
        schedule.step()


def step_times(models, x, y, rounds):
    """Each model's median milliseconds a training step. They take turns, so that a busy machine slows them alike."""
    runs = [(model, torch.optim.Adam(model.parameters(), 1e-4, fused=True), []) for model in models]
    for _ in range(rounds):
        for model, optimizer, times in runs:
            start = time.perf_counter()
            step(model, optimizer, x, y).item()  # waits for a GPU
            times.append(time.perf_counter() - start)
    return [1e3 * statistics.median(times) for _, _, times in runs]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a few epochs")
    epochs, rounds = (8, 5) if parser.parse_args(argv).quick else (60, 300)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, test_x, y, test_y = (part.to(device) for part in read_digits())

    print("The first run compiles the kernels before its first step. Later runs load them from a cache.")
    models = {
        "Tversky head": classifier(lambda: tk.TverskyProjection(WIDTH, 10, FEATURES)),
        "nn.Linear": classifier(lambda: nn.Linear(WIDTH, 10)),
    }
    accuracy = {}
    for name, model in models.items():
        train(model.to(device), x, y, epochs, name)
        accuracy[name] = (model(test_x).argmax(1) == test_y).float().mean().item()

    ours, plain = copy.deepcopy(models["Tversky head"]), copy.deepcopy(models["Tversky head"])
    plain[-1] = PlainHead(plain[-1])
    our_ms, plain_ms = step_times([ours, plain], x[:BATCH], y[:BATCH], rounds)

    print(f"test accuracy  {', '.join(f'{name} {value:.1%}' for name, value in accuracy.items())}")
    print(f"backend        {tk.backend_for(x.device)}")
    print(f"training step  {our_ms:.2f} ms, plain PyTorch {plain_ms:.2f} ms ({plain_ms / our_ms:.2f}×)")
    return accuracy


if __name__ == "__main__":
    main()
