"""What real models do: a language model's loss and decoding, straight-through steps, and explanations."""

from functools import partial

import pytest
import torch

import tversky_kernels as tk
from bench import folded, plain, problems
from bench.memory import peak_bytes
from bench.problems import MAIN_DTYPE, compiled, describe, stepper, tensors
from bench.race import DEVICE, Race, seconds

WIDTH, FEATURES, CLASSES = 768, 1024, 50_257


def loss_steps(shape, ignored=0.0):
    inputs, target = tensors(shape, MAIN_DTYPE, True), torch.randint(shape[3], shape[:1], device=DEVICE)
    target[torch.randperm(len(target))[: int(ignored * len(target))]] = -100

    def of(function):
        return lambda a, b, features, *scalars: function(a, b, features, target, *scalars, scale=shape[2] ** -0.5)

    losses = {"ours": of(tk.cross_entropy)}
    for name, loss in ("plain", of(plain.cross_entropy)), ("same library", of(folded.cross_entropy)):
        losses |= {name: loss, f"{name} compiled": compiled(loss)}
    if hasattr(torch.nn.functional, "linear_cross_entropy"):
        losses["`linear_cross_entropy`"] = of(folded.linear_cross_entropy)
    return {name: stepper(loss, inputs) for name, loss in losses.items()}


def test_the_tuned_rivals_compute_the_same_loss():
    steps = loss_steps((600, 20, 30, 40), ignored=0.5)
    torch.manual_seed(0)  # each step draws its upstream gradient
    expected = steps["plain"]()
    for name in steps.keys() & {"ours", "same library", "`linear_cross_entropy`"}:
        torch.manual_seed(0)
        torch.testing.assert_close(steps[name](), expected)


@pytest.mark.headline
def test_loss(enter):
    shape = (1024 if DEVICE == "cpu" else 8192, WIDTH, FEATURES, CLASSES)
    steps, work = loss_steps(shape), problems.work_of(shape, MAIN_DTYPE, True)
    ours, rivals = steps.pop("ours"), {name: steps.pop(name) for name in ("plain", "plain compiled")}
    race = Race(ours, rivals, work=work, memory=True, tuned=steps)
    enter("Training", describe(shape, MAIN_DTYPE, name="fused loss"), race, 2 if DEVICE == "cpu" else 1)


def test_ignored_targets(enter):
    shape = (8192, WIDTH, FEATURES, CLASSES)
    few, every = (loss_steps(shape, ignored)["ours"] for ignored in (0.75, 0))
    name = describe(shape, MAIN_DTYPE, name="three quarters ignored")
    enter("Ignored targets", name, Race(few, {"none ignored": every}), 3 if DEVICE == "cpu" else None)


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
    for name, step in steps.items():
        if name == "ours" or (rivals and "same library" not in name):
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
