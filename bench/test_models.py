"""What real models do: a language model's loss and decoding, straight-through steps, and explanations."""

from functools import partial

import pytest
import torch

import tversky_kernels as tk
from bench import plain, problems
from bench.memory import peak_bytes
from bench.problems import MAIN_DTYPE, compiled, describe, stepper, tensors
from bench.race import DEVICE, Race, seconds

WIDTH, FEATURES, CLASSES = 768, 1024, 50_257


def loss_steps(shape):
    """Ours, plain and plain compiled."""
    inputs, target = tensors(shape, MAIN_DTYPE, True), torch.randint(shape[3], shape[:1], device=DEVICE)

    def loss(module, a, b, features, *scalars):
        return module.cross_entropy(a, b, features, target, *scalars, scale=shape[2] ** -0.5)

    return [
        stepper(function, inputs)
        for function in (partial(loss, tk), partial(loss, plain), compiled(partial(loss, plain)))
    ]


@pytest.mark.headline
def test_loss(enter):
    shape = (1024 if DEVICE == "cpu" else 8192, WIDTH, FEATURES, CLASSES)
    ours, eager, fused = loss_steps(shape)
    race = Race(ours, {"plain": eager, "plain compiled": fused}, work=problems.work_of(shape, MAIN_DTYPE, True))
    name = describe(shape, MAIN_DTYPE, name="fused loss")
    enter("Training", name, problems.with_details(race, shape), 2 if DEVICE == "cpu" else 1)


@pytest.mark.parametrize(
    ("shape", "rivals"),
    [
        pytest.param((8192, WIDTH, FEATURES, CLASSES), True, marks=pytest.mark.headline),
        ((8192, 32, 32, CLASSES), False),
        ((81920, 32, 32, CLASSES), False),
    ],
    ids=str,
)
def test_loss_memory(results, shape, rivals):
    steps, figures = loss_steps(shape), {}
    for name, step in zip(["ours", "plain", "plain compiled"][: 3 if rivals else 1], steps, strict=False):
        figures[f"{name}, MiB"] = peak_bytes(step, DEVICE) / 2**20
    figures["one logit matrix, MiB"] = shape[0] * shape[3] * MAIN_DTYPE.itemsize / 2**20
    results("Peak memory of the loss", describe(shape, MAIN_DTYPE), {"figures": figures})


@pytest.fixture(scope="module")
def head():
    return tk.TverskyProjection(WIDTH, CLASSES, FEATURES, device=DEVICE, dtype=MAIN_DTYPE).requires_grad_(False)


@pytest.mark.headline
def test_decoding(enter, head):
    """`generate` holds the head in `prepared()`, and calls it once a token."""
    x, linear = torch.randn(1, WIDTH).to(head.weight), torch.nn.Linear(WIDTH, CLASSES, False).to(head.weight)
    strengths, scalars = plain.activate(head.weight, head.features), head.scalars()
    lacking, afresh = plain.absent(strengths), [x, head.weight, head.features, *scalars]
    rivals = {"plain": stepper(plain.similarity, afresh), "plain compiled": stepper(compiled(plain.similarity), afresh)}
    others = {
        "plain, projection kept": lambda: plain.kept_scores(
            plain.activate(x, head.features), strengths, lacking, *scalars
        ),
        "nn.Linear": partial(linear.requires_grad_(False), x),
    }
    with head.prepared():
        enter("Decoding", f"one token, {CLASSES:,} classes", Race(partial(head, x), rivals, others), 5)


def test_explaining(results, head):
    x = torch.randn(WIDTH).to(head.weight)
    explain = partial(tk.explain.prediction, head, x)
    figures = {"seconds": sorted(seconds(explain) for _ in range(5))[2]}
    results("Explaining", f"one prediction of {CLASSES:,} classes", {"figures": figures})


@pytest.mark.parametrize("model", ["contrast", "ratio"])
@pytest.mark.parametrize(
    "shape",
    [(256, 36, 20, 10), (64, 128, 128, 10), (1024, 768, 1024, 768), (256, 768, 1024, 16384), (2048, 64, 512, 2048)],
    ids=str,
)
def test_straight_through(enter, shape, model):
    inputs = tensors(shape, MAIN_DTYPE, True)
    through, exact = (stepper(partial(tk.similarity, model=model, straight_through=on), inputs) for on in (True, False))
    enter(
        "Straight-through", describe(shape, MAIN_DTYPE, model=model), Race(through, {"exact gradient": exact}), 1 / 1.3
    )
