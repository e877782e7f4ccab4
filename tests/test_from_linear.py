"""`tk.from_linear`, against the linear layer that it was given."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import reference
import tversky_kernels as tk

WIDTH = 24


@pytest.fixture(autouse=True)
def no_warning_of_a_poor_match():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the Tversky layer")
        yield


def error(layer, linear, x, keep="logits"):
    new, old = layer(x.to(layer.weight)).double(), linear(x).double()
    if keep == "softmax":
        new, old = new - new.mean(1, keepdim=True), old - old.mean(1, keepdim=True)
    return ((new - old).norm() / old.norm()).item()


def without(x, direction):
    return x - torch.outer(x @ direction, direction)


def unit():
    return F.normalize(torch.randn(WIDTH), dim=0)


def normed(rows):
    """As a LayerNorm gives them: no row has a part along the all-ones direction."""
    return F.layer_norm(torch.randn(rows, WIDTH), [WIDTH])


@pytest.mark.parametrize("outputs", [1, 2, 3, 11, 20])
@pytest.mark.parametrize("bias", [False, True])
def test_few_outputs_are_exact_on_any_input(outputs, bias):
    linear, x = nn.Linear(WIDTH, outputs, bias=bias).double(), 50 * torch.randn(40, WIDTH).double() + 7
    layer = tk.from_linear(linear)
    assert (layer.num_features, layer.bias is not None) == (4 * outputs, bias)
    torch.testing.assert_close(layer(x), linear(x))
    scores = reference.similarity(x, layer.weight, layer.features, *layer.scalars())
    torch.testing.assert_close(layer.scale * scores, F.linear(x, linear.weight))


@pytest.mark.parametrize("outputs", [5, 90])
def test_softmax_takes_half_the_features(outputs):
    linear, x = nn.Linear(WIDTH, outputs), normed(50)
    whole, half = (tk.from_linear(linear, normed(200), keep=keep) for keep in ("logits", "softmax"))
    assert whole.num_features == 2 * half.num_features == 4 * min(outputs, WIDTH - 1)
    torch.testing.assert_close(whole(x), linear(x), rtol=0, atol=1e-4)
    torch.testing.assert_close(half(x).softmax(1), linear(x).softmax(1), rtol=0, atol=1e-5)


def test_a_direction_that_the_inputs_never_use_costs_nothing():
    linear, unused = nn.Linear(WIDTH, 90), unit()
    inputs, x = (without(torch.randn(rows, WIDTH) + 1, unused) for rows in (200, 50))
    layer = tk.from_linear(linear, inputs.view(4, 50, WIDTH))
    assert error(layer, linear, x) < 1e-4
    assert (layer.projections(layer.weight) > 0).sum(1).tolist() == [2 * (WIDTH - 1)] * 90


def test_a_null_direction_needs_no_inputs():
    linear, x = nn.Linear(WIDTH, 90, bias=False), torch.randn(50, WIDTH)
    column = copy.deepcopy(linear)
    column.weight.data[:, 3] = 0
    assert error(tk.from_linear(column), column, x) < 2e-3
    linear.weight.data = without(linear.weight.data, unit())
    with pytest.warns(UserWarning, match="in bfloat16 its error is"):
        assert error(tk.from_linear(linear), linear, x) < 5e-3


def test_rows_that_depend_on_each_other_are_matched():
    linear, x = nn.Linear(WIDTH, 6, bias=False), torch.randn(50, WIDTH)
    linear.weight.data -= linear.weight.data.mean(0)
    assert error(tk.from_linear(linear), linear, x) < 2e-3


def test_the_direction_that_is_lost_matters_least():
    linear, spread = nn.Linear(WIDTH, 90, bias=False), torch.ones(WIDTH)
    # Coordinate 0 varies least, but weighs much. Losing coordinate 1 costs a tenth as much.
    spread[:2] = torch.tensor([0.01, 0.1])
    linear.weight.data[:, 0] *= 100
    inputs, x = torch.randn(2, 500, WIDTH) * spread
    least = (torch.outer(x[:, 1], linear.weight[:, 1]).norm() / linear(x).norm()).item()
    assert error(tk.from_linear(linear, inputs), linear, x) < 1.6 * least


@pytest.mark.parametrize("keep", ["logits", "softmax"])
@pytest.mark.parametrize("rank", [3, 10])
def test_fewer_features_come_near_the_best_of_their_rank(keep, rank):
    linear, x = nn.Linear(WIDTH, 90, bias=False), normed(600) * torch.logspace(0, -1, WIDTH)
    outputs = linear(x) - (keep == "softmax") * linear(x).mean(1, keepdim=True)
    singular = torch.linalg.svdvals(outputs)
    with pytest.warns(UserWarning, match="does not match"):
        layer = tk.from_linear(linear, x, rank * (4 if keep == "logits" else 2), keep=keep)
    assert error(layer, linear, x, keep) < 1.05 * singular[rank:].norm() / singular.norm()


@pytest.mark.parametrize("outputs", [3, 90])
def test_more_features_change_nothing_and_then_learn(outputs):
    linear, x, target = nn.Linear(WIDTH, outputs), normed(200), torch.randint(outputs, (200,))
    needed = tk.from_linear(linear, x).num_features
    layer = tk.from_linear(linear, x, needed + 31)
    torch.testing.assert_close(layer(x), linear(x), rtol=0, atol=1e-4)
    layer(x, target=target).backward()
    assert layer.features.grad[needed:].norm(dim=1).median() > 1e-4


@pytest.mark.parametrize("outputs", [3, 90])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_match_survives_16_bits(outputs, dtype):
    linear, x = nn.Linear(WIDTH, outputs), normed(200)
    narrow = tk.from_linear(copy.deepcopy(linear).to(dtype), x.to(dtype))
    assert narrow.weight.dtype == dtype
    for layer in narrow, tk.from_linear(linear, x).to(dtype):
        assert error(layer, linear, x) < 4 * torch.finfo(dtype).eps


def test_options_reach_the_layer_and_the_linear_is_untouched():
    linear, x = nn.Linear(WIDTH, 4).eval(), torch.randn(9, WIDTH)
    before = copy.deepcopy(linear.state_dict())
    with torch.autocast("cpu"):
        layer = tk.from_linear(linear, scale=3.0, straight_through=False, intersection="product")
    assert (layer.scale, layer.straight_through, layer.training) == (3.0, False, False)
    torch.testing.assert_close(layer(x), linear(x))
    layer.bias.data.zero_()
    torch.testing.assert_close(linear.state_dict(), before, rtol=0, atol=0)


def test_the_weights_alone_carry_the_match():
    """Even with the largest offset. `Trainer` resumes from them, into a head that was matched on other inputs."""
    linear, x = nn.Linear(WIDTH, 90), torch.randn(50, WIDTH)
    linear.weight.data[:, 3] = 0
    layer = tk.from_linear(linear)
    other = tk.TverskyProjection(WIDTH, 90, layer.num_features, bias=True)
    other.load_state_dict(dict(layer.state_dict()))
    assert error(other, linear, x) < 2e-3


def test_too_few_samples_are_not_trusted():
    with pytest.warns(UserWarning, match="does not match"):
        tk.from_linear(nn.Linear(WIDTH, 90), torch.randn(WIDTH - 4, WIDTH))


def test_one_feature_is_a_warning():
    with pytest.warns(UserWarning, match="does not match"):
        assert tk.from_linear(nn.Linear(WIDTH, 4), num_features=1).num_features == 1


def final_loss(head, classes):
    """Of a small network that learns a random teacher's labels."""
    torch.manual_seed(1)
    x = torch.randn(2000, 8)
    target = (x @ torch.randn(8, classes)).argmax(1)
    body = nn.Sequential(nn.Linear(8, WIDTH), nn.GELU(), nn.LayerNorm(WIDTH))
    model = nn.Sequential(body, head(body(x).detach()))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for rows in torch.randint(len(x), (120, 64)):
        F.cross_entropy(model(x[rows]), target[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return F.cross_entropy(model(x), target).item()


@pytest.mark.parametrize(("classes", "features"), [(5, 20), (5, 128), (60, 48), (60, 128)])
def test_an_untrained_head_learns_as_well_as_a_fresh_one(classes, features):
    warnings.filterwarnings("ignore", "the Tversky layer does not match")
    linear = nn.Linear(WIDTH, classes)
    nn.init.normal_(linear.weight, std=0.02)
    fresh = final_loss(lambda _: tk.TverskyProjection(WIDTH, classes, features, bias=True), classes)
    assert final_loss(lambda x: tk.from_linear(linear, x, features), classes) < fresh


@pytest.mark.parametrize("classes", [5, 60])
def test_a_zero_weight_gives_the_bias_and_learns(classes):
    linear, x = nn.Linear(WIDTH, classes), torch.randn(9, WIDTH)
    nn.init.zeros_(linear.weight)
    layer = tk.from_linear(linear)
    torch.testing.assert_close(layer(x), linear(x))
    assert final_loss(lambda _: layer, classes) < final_loss(lambda _: linear, classes)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"linear": nn.Identity()}, TypeError, "got Identity"),
        ({"linear": nn.Linear(4, 9)}, ValueError, "pass inputs"),
        ({"linear": nn.Linear(4, 2, device="meta")}, ValueError, "meta device"),
        ({"linear": nn.Linear(4, 1), "keep": "softmax"}, ValueError, "single output"),
        ({"keep": "top"}, ValueError, "keep must be"),
        ({"inputs": torch.ones(5, 3)}, ValueError, r"\[rows, 4\]"),
        ({"inputs": torch.ones(0, 4)}, ValueError, "rows ≥ 1"),
        ({"inputs": torch.full((5, 4), torch.nan)}, ValueError, "NaN"),
        ({"inputs": 64}, TypeError, "got int"),
        ({"num_features": 0}, ValueError, "num_features"),
        ({"model": "ratio", "alpha": 1.0}, ValueError, "model, alpha"),
        ({"scale": 0.0}, ValueError, "positive"),
    ],
)
def test_bad_input_is_named(arguments, kind, message):
    with pytest.raises(kind, match=message):
        tk.from_linear(**{"linear": nn.Linear(4, 2)} | arguments)
