import pytest
import torch
from torch import nn

import tversky_kernels as tk
from tests.test_explain import on_coordinates
from tversky_kernels import diagnostics


def test_counts_on_a_batch_worked_by_hand():
    a = torch.tensor([[1.0, 2, 0, 0], [1, -2, 0, 0], [3, 0, -1, 0]])
    b = torch.tensor([[0.0, 0, 0, -1], [0, 5, 0, 0], [0, -1, 0, 0]])
    report = tk.health(on_coordinates(4), a, b)
    assert report.inputs.never_on.tolist() == [False, False, True, True]
    assert report.inputs.always_on.tolist() == [True, False, False, False]
    assert (report.inputs.density, report.inputs.strength) == pytest.approx((4 / 12, (20 / 12) ** 0.5))
    assert report.targets.empty.tolist() == [True, False, True]
    assert report.ties.tolist() == [False, True, True]
    assert "67% of the targets have no feature" in str(report)
    assert "67% of the inputs tie" in str(report)


@pytest.mark.parametrize(
    "options", [{}, {"model": "ratio"}, {"normalize": True, "intersection": "pooled_min"}], ids=str
)
def test_fresh_layers_are_healthy(options):
    x = torch.randn(4, 50, 16)
    for layer in (tk.TverskyProjection(16, 20, 64, **options), tk.TverskySimilarity(16, 64, **options)):
        report = tk.health(layer, x)
        assert report.inputs.objects == 200
        assert report.problems == []
        assert str(report).endswith("no problem found")


def test_uniform_features_on_positive_inputs_are_always_on():
    report = tk.health(tk.TverskyProjection(16, 3, 64, init="uniform"), torch.rand(100, 16))
    assert report.inputs.always_on.all()
    assert [problem.split(",")[0] for problem in report.problems] == [
        "100% of the features are never or always on in the inputs"
    ]


def test_ties_count_the_bias_and_do_not_depend_on_chunking(monkeypatch):
    monkeypatch.setattr(diagnostics, "PAIRS_AT_ONCE", 7)
    layer, x = tk.TverskyProjection(16, 2, 64, bias=True), torch.randn(20, 16)
    nn.init.zeros_(layer.weight)
    assert tk.health(layer, x).ties.tolist() == [True] * 20
    nn.init.normal_(layer.bias)
    assert tk.health(layer, x).ties.tolist() == [False] * 20


def test_a_nan_is_reported():
    x = torch.randn(100, 16)
    x[7, 2] = torch.nan
    report = tk.health(tk.TverskyProjection(16, 3, 64), x)
    assert report.not_finite.nonzero().tolist() == [[7]]
    assert report.problems == ["1 of the inputs have a NaN or infinite score"]


def test_bad_input_is_named():
    layer, x = tk.TverskyProjection(16, 3, 64), torch.randn(5, 16)
    with pytest.raises(TypeError, match="got Linear"):
        tk.health(nn.Linear(16, 3), x)
    with pytest.raises(TypeError, match="takes no b"):
        tk.health(layer, x, x)
    with pytest.raises(ValueError, match="empty batch"):
        tk.health(layer, x[:0])
    with pytest.raises(ValueError, match="width"):
        tk.health(layer, x[:, :3])


@pytest.mark.parametrize(("outputs", "features"), [(1, None), (30, None), (90, None), (90, 1000)])
def test_a_head_made_from_a_linear_one_is_healthy(outputs, features):
    # Far from the origin, so that many inputs have the same one of a pair.
    x = nn.functional.layer_norm(torch.randn(300, 32) + 9 * torch.randn(32), [32])
    report = tk.health(tk.from_linear(nn.Linear(32, outputs), x, features), x)
    assert report.paired.sum() == 4 * min(outputs, 31)
    assert report.problems == []
    assert "opposite pairs" in str(report)


@pytest.mark.parametrize("width", [2, 16])
def test_opposites_by_chance_or_collapse_excuse_nothing(width):
    layer, x = tk.TverskyProjection(width, 20, 64), torch.randn(100, width)
    layer.weight.data = layer.weight.data[:1] * torch.rand(20, 1)
    assert "always on in the targets" in str(tk.health(layer, x))
    layer.features.data = torch.randn(64, 1) * layer.features.data[:1]
    assert "always on in the targets" in str(tk.health(layer, x))
