"""The layers' defaults train, with no tuning."""

import inspect
import math
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tversky_kernels as tk
from examples import digits
from examples.digits import read_digits
from tests.conftest import running_on

OPTIMIZERS = {
    "adam": lambda parameters: torch.optim.Adam(parameters, 1e-3, fused=True),
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.05, momentum=0.9),
}
ENCODERS = {"pixels": nn.Identity, "layer_norm": lambda: nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64))}


@cache
def digits_accuracy(encoder, optimizer, num_features=None, model=None):
    """The mean over two seeds, with a linear head if `model` is None."""
    x, test_x, y, test_y = read_digits()
    total = 0.0
    for seed in range(2):
        torch.manual_seed(seed)
        body, batches = ENCODERS[encoder](), torch.randint(len(x), (400, 64))
        network = nn.Sequential(
            body, tk.TverskyProjection(64, 10, num_features, model=model) if model else nn.Linear(64, 10)
        )
        update = OPTIMIZERS[optimizer](network.parameters())
        for rows in batches:
            update.zero_grad()
            F.cross_entropy(network(x[rows]), y[rows]).backward()
            update.step()
        total += (network(test_x).argmax(1) == test_y).float().mean().item()
    return total / 2


@pytest.mark.parametrize("model", ["contrast", "ratio"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(("encoder", "num_features"), [("pixels", 128), ("layer_norm", 128), ("layer_norm", 1024)])
def test_a_head_ends_within_a_point_of_linear(encoder, num_features, optimizer, model):
    assert digits_accuracy(encoder, optimizer, num_features, model) >= digits_accuracy(encoder, optimizer) - 0.01


@pytest.mark.parametrize("model", ["contrast", "ratio"])
@pytest.mark.parametrize(
    ("width", "classes", "num_features"), [(32, 2, 128), (64, 10, 128), (64, 10, 8192), (768, 1000, 1024)]
)
def test_a_head_starts_near_log_classes(width, classes, num_features, model):
    x, y = torch.randn(512, width), torch.arange(512) % classes
    loss = tk.TverskyProjection(width, classes, num_features, model=model)(x, target=y)
    # On these inputs nn.Linear starts about 0.15 above.
    assert loss.item() == pytest.approx(math.log(classes), abs=0.2)


def specific_and_general(pairs, width=256):
    """Embeddings that share a topic, an offset as real ones do, and a noisy trace of which is the more general."""
    offset, generality = torch.randn(2, width)
    topic = torch.randn(pairs, width)
    return [topic + torch.randn(pairs, width) + 0.5 * offset + side * 0.1 * generality for side in (-1, 1)]


@pytest.mark.parametrize("model", ["contrast", "ratio"])
@pytest.mark.parametrize("norm", [F.normalize, lambda x: F.layer_norm(x, x.shape[1:])], ids=["unit", "layer_norm"])
def test_a_similarity_learns_direction_at_either_scale(norm, model):
    (a, test_a), (b, test_b) = (norm(side).split(8000) for side in specific_and_general(9000))
    layer = tk.TverskySimilarity(256, 128, model=model)
    update = OPTIMIZERS["adam"](layer.parameters())
    for rows in torch.randint(len(a), (200, 64)):
        update.zero_grad()
        F.softplus(layer.paired(b[rows], a[rows]) - layer.paired(a[rows], b[rows])).mean().backward()
        update.step()
    # The best possible is Φ(0.2·√256 / √2) = 98.8%.
    assert (layer.paired(test_a, test_b) > layer.paired(test_b, test_a)).float().mean() > 0.95


def test_both_constructors_show_the_same_keywords():
    shared, projection = (inspect.signature(layer).parameters for layer in (tk.TverskySimilarity, tk.TverskyProjection))
    assert set(projection) - set(shared) == {"out_features", "bias"}
    assert {"init", "scale", "alpha", "intersection", "straight_through", "dtype"} <= set(shared) <= set(projection)


def test_a_projection_passes_on_every_keyword():
    options = {"init": "uniform", "scale": 3.0, "intersection": "min", "difference": "subtractmatch", "model": "ratio"}
    options |= {"normalize": True, "smoothing": 2.0, "straight_through": False, "signed": True}
    layer = tk.TverskyProjection(3, 4, 5, theta=6, alpha=7, beta=8, device="cpu", dtype=torch.float64, **options)
    assert {name: getattr(layer, name) for name in options} == options
    assert torch.cat(layer.scalars()).tolist() == [6, 7, 8]
    assert {parameter.dtype for parameter in layer.parameters()} == {torch.float64}


@pytest.mark.parametrize("model", ["contrast", "ratio"])
def test_reset_parameters_draws_what_the_constructor_does(model):
    layer = tk.TverskyProjection(3, 4, 50, bias=True, model=model, device="meta").to_empty(device="cpu")
    torch.manual_seed(1)
    layer.reset_parameters()
    torch.manual_seed(1)
    torch.testing.assert_close(layer.state_dict(), tk.TverskyProjection(3, 4, 50, bias=True, model=model).state_dict())


def test_the_demo_trains_alike_on_the_triton_and_cpu_backends(monkeypatch):
    small = pytest.importorskip("tversky_kernels.backends.triton.single_pass_backward")
    (x, _, y, _), losses, backward, passes = read_digits(), {}, small.backward, []
    monkeypatch.setattr(small, "backward", lambda *x: passes.append(1) or backward(*x))
    for name in "cpu", "triton":
        model = digits.classifier(lambda: tk.TverskyProjection(digits.WIDTH, 10, digits.FEATURES))
        with running_on(name):
            device = torch.empty(0).device
            optimizer = torch.optim.SGD(model.to(device).parameters(), 0.1)
            losses[name] = [
                digits.step(model, optimizer, x[:32].to(device), y[:32].to(device)).item() for _ in range(3)
            ]
    assert len(passes) == 3 and losses["triton"][-1] < losses["triton"][0] - 0.1
    assert losses["triton"] == pytest.approx(losses["cpu"], rel=1e-5)
