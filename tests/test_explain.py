import itertools

import pytest
import torch
from torch import nn

import tversky_kernels as tk
from reference import continuous as reference

PER_FEATURE = list(
    itertools.product(("product", "min", "max", "mean", "gmean", "softmin"), ("ignorematch", "subtractmatch"))
)
MODELS = [{}, {"normalize": True}, {"model": "ratio"}, {"model": "ratio", "signed": True, "smoothing": 1.0}]
A, B = torch.tensor([1.0, 3, 5, 0, 0]), torch.tensor([2.0, 1, 0, 4, 0])


def on_coordinates(width, **options):
    """A layer whose features are the coordinates."""
    layer = tk.TverskySimilarity(width, width, **options)
    nn.init.eye_(layer.features)
    return layer


def head(**options):
    layer = tk.TverskyProjection(6, 5, 19, bias=True, theta=1.5, alpha=0.75, beta=-0.25, dtype=torch.float64, **options)
    nn.init.normal_(layer.bias)
    return layer


def test_contrast_shares_of_the_worked_example():
    shares = tk.explain.pair(on_coordinates(5, theta=2, alpha=1, beta=0.5, scale=10), A, B)
    assert shares.common.tolist() == [40, 60, 0, 0, 0]
    assert shares.a_only.tolist() == [0, 0, -50, 0, 0]
    assert shares.b_only.tolist() == [0, 0, 0, -20, 0]
    assert shares.output == 30


def test_ratio_shares_are_of_the_numerator_and_denominator():
    shares = tk.explain.pair(on_coordinates(5, theta=2, alpha=1, beta=0.5, model="ratio", smoothing=3, scale=4), A, B)
    assert shares.common.tolist() == [4, 6, 0, 0, 0]
    assert shares.total.tolist() == [4, 6, 5, 2, 0]
    assert shares.output == 4 * 10 / (17 + 3)


def test_empty_sets_have_a_ratio_of_zero():
    assert tk.explain.pair(on_coordinates(5, model="ratio"), -A, -B).output == 0


@pytest.mark.parametrize(("intersection", "difference"), PER_FEATURE)
def test_each_share_is_the_reference_score_of_that_feature_alone(intersection, difference):
    options = {"intersection": intersection, "difference": difference}
    layer, x = head(**options), torch.randn(7, 6, dtype=torch.float64)
    shares = tk.explain.prediction(layer, x, 3)
    for k, feature in enumerate(layer.features.detach().split(1)):
        common, a_only, b_only = reference.paired_measures(x, layer.weight[3].detach(), feature, **options)
        torch.testing.assert_close(shares.common[:, k], layer.scale * 1.5 * common)
        torch.testing.assert_close(shares.a_only[:, k], layer.scale * -0.75 * a_only)
        torch.testing.assert_close(shares.b_only[:, k], layer.scale * 0.25 * b_only)


@pytest.mark.parametrize("options", MODELS, ids=str)
def test_shares_give_back_the_highest_output(options):
    layer, x = head(**options), torch.randn(2, 7, 6, dtype=torch.float64)
    shares, (best, index) = tk.explain.prediction(layer, x), layer(x).detach().max(-1)
    assert torch.equal(shares.prototype, index)
    torch.testing.assert_close(shares.output, best)
    torch.testing.assert_close(shares[1][4].output, best[1, 4])
    assert not shares.output.requires_grad


def test_one_input_against_several_prototypes():
    layer, x = head(), torch.randn(6, dtype=torch.float64)
    torch.testing.assert_close(tk.explain.prediction(layer, x, torch.arange(5)).output, layer(x).detach())
    torch.testing.assert_close(tk.explain.prediction(layer, x).output, layer(x).detach().max())


def two_classes(first, second, **options):
    layer = tk.TverskyProjection(5, 2, 5, theta=2, alpha=1, beta=0.5, scale=1, **options)
    nn.init.eye_(layer.features)
    layer.weight.data = torch.stack([first, second])
    return layer


def test_gap_shares_of_the_worked_example():
    shares = tk.explain.prediction(two_classes(A, B), A, versus=1)
    assert shares.common.tolist() == [2 - 4, 18 - 6, 50, 0, 0]
    assert shares.a_only.tolist() == [0, 0, 5, 0, 0]
    assert shares.b_only.tolist() == [0, 0, 0, 2, 0]
    assert (shares.prototype, shares.versus, shares.output) == (0, 1, 67)


@pytest.mark.parametrize("options", MODELS, ids=str)
def test_gap_shares_sum_to_the_gap_and_change_sign_with_it(options):
    layer, x = head(**options), torch.randn(7, 6, dtype=torch.float64)
    values, indices = layer(x).detach().topk(2)
    shares = tk.explain.prediction(layer, x, versus=indices[:, 1])
    torch.testing.assert_close(shares.total.sum(-1) + shares.bias, values[:, 0] - values[:, 1])
    torch.testing.assert_close(shares[3].output, values[3, 0] - values[3, 1])
    torch.testing.assert_close(
        tk.explain.prediction(layer, x, indices[:, 1], versus=indices[:, 0]).total, -shares.total
    )


def test_a_ratios_gap_is_shared_by_distinctive_features_too():
    extra = torch.tensor([0.0, 0, 0, 4, 0])
    shares = tk.explain.prediction(two_classes(A, A + extra, model="ratio"), A, 0, versus=1)
    assert not shares.common.any()
    torch.testing.assert_close(shares.b_only, torch.tensor([0, 0, 0, 1 - 70 / 72, 0]))


def test_a_gap_to_a_ratio_with_no_denominator():
    layer = two_classes(A, -A, model="ratio")
    nn.init.zeros_(layer.alpha)
    assert tk.explain.prediction(layer, A, 1, versus=0).output == pytest.approx(-1)
    assert not tk.explain.prediction(layer, -A, 1, versus=0).total.any()


def test_one_class_versus_several():
    layer, x = head(), torch.randn(6, dtype=torch.float64)
    shares = tk.explain.prediction(layer, x, 2, versus=torch.arange(5))
    torch.testing.assert_close(shares.output, (layer(x)[2] - layer(x)).detach())
    assert (shares[4].prototype, shares[4].versus) == (2, 4)
    with pytest.raises(IndexError, match="versus must be from 0 to 4"):
        tk.explain.prediction(layer, x, versus=-1)
    with pytest.raises(ValueError, match="must broadcast"):
        tk.explain.prediction(layer, x, torch.arange(2), versus=torch.arange(3))


def test_low_precision_shares_are_float32():
    layer = on_coordinates(5, theta=2, alpha=1, beta=0.5, scale=1)
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = tk.explain.pair(layer, A, B)
    for shares in (under_autocast, tk.explain.pair(layer.bfloat16(), A.bfloat16(), B.bfloat16())):
        torch.testing.assert_close(shares.total, torch.tensor([4.0, 6, -5, -2, 0]))


def test_only_the_named_prototype_is_projected(monkeypatch):
    layer, projected = tk.TverskyProjection(4, 50_257, 8), []
    projections = layer.projections
    monkeypatch.setattr(layer, "projections", lambda x: projected.append(x.shape) or projections(x))
    monkeypatch.setattr(layer, "forward", None)
    tk.explain.prediction(layer, torch.randn(4), 50_000)
    assert projected == [(4,), (4,)]


def test_a_nan_is_not_explained_away():
    assert tk.explain.pair(on_coordinates(5), A * torch.nan, B).output.isnan()


@pytest.mark.parametrize("options", [{"intersection": "pooled_min"}, {"difference": "pooled_subtractmatch"}], ids=str)
def test_pooled_forms_say_that_they_have_no_shares(options):
    with pytest.raises(ValueError, match=r"pooled_.*no share"):
        tk.explain.pair(on_coordinates(5, **options), A, B)


@pytest.mark.parametrize(
    ("prototype", "error", "message"),
    [
        (5, IndexError, "from 0 to 4; got 5"),
        (-100, IndexError, "got -100"),
        (1.0, TypeError, "must be an index"),
        (torch.arange(2), ValueError, "must broadcast"),
    ],
)
def test_bad_prototypes_are_named(prototype, error, message):
    with pytest.raises(error, match=message):
        tk.explain.prediction(head(), torch.randn(7, 6, dtype=torch.float64), prototype)


def test_a_similarity_layer_has_no_prediction():
    with pytest.raises(TypeError, match="use `pair`"):
        tk.explain.prediction(on_coordinates(5), A)


def test_salience_ranks_best_first_and_ties_to_the_lower_index():
    objects = torch.stack([B, -A, A, B])
    values, indices = tk.explain.most_salient(on_coordinates(5), objects)
    assert (values.tolist(), indices.tolist()) == ([9, 7, 7, 0], [2, 0, 3, 1])
    assert tk.explain.most_salient(on_coordinates(5), objects, 2).indices.tolist() == [2, 0]


def test_salience_is_of_the_objects_as_the_layer_sees_them():
    values, _ = tk.explain.most_salient(on_coordinates(2, normalize=True), torch.tensor([[30.0, 40.0]]))
    torch.testing.assert_close(values, torch.tensor([1.4]))


def test_semantic_fields():
    layer, third = on_coordinates(5), torch.tensor([1.0, -1, 0, 0, 2])
    a, b, c = (tk.explain.feature_set(layer, x) for x in (A, B, third))
    assert (a & b).indices.tolist() == [0, 1]
    assert (a | b).indices.tolist() == [0, 1, 2, 3]
    assert (a - b).indices.tolist() == [2]
    values, indices = ((a & b) - c).rank(torch.stack([third, B, A]))
    assert (values.tolist(), indices.tolist()) == ([3, 1, 0], [2, 1, 0])


def test_fields_refuse_what_has_no_meaning():
    layer = on_coordinates(5)
    a = tk.explain.feature_set(layer, A)
    with pytest.raises(ValueError, match="different feature banks"):
        a & tk.explain.feature_set(on_coordinates(5), A)
    with pytest.raises(TypeError, match="from `feature_set`"):
        a - B
    with pytest.raises(ValueError, match="no features"):
        (a - a).rank(B[None])
    with pytest.raises(ValueError, match="k must be"):
        a.rank(B[None], 2)
    with pytest.raises(ValueError, match=r"\[M, d\]"):
        a.rank(B)
    with pytest.raises(ValueError, match="one object"):
        tk.explain.feature_set(layer, A[None])
    with pytest.raises(ValueError, match="NaN"):
        tk.explain.feature_set(layer, A * torch.nan)


@pytest.mark.parametrize("learn", [True, False])
def test_prototypes_given_as_inputs_pass_through_the_encoder(learn):
    encoder, layer = nn.Sequential(nn.Flatten(), nn.Linear(12, 6)), tk.TverskySimilarity(6, 19)
    images, x = torch.randn(3, 4, 3), torch.randn(5, 4, 3)
    model, original = tk.explain.PrototypeClassifier(encoder, layer, images, learn=learn), images.clone()
    scores = model(x)
    torch.testing.assert_close(scores, layer(encoder(x), encoder(images)))
    torch.testing.assert_close(model.explain(x).output, scores.detach().amax(1))
    torch.testing.assert_close(model.explain(x, 1).output, scores.detach()[:, 1])

    scores.sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert torch.equal(model.prototypes, original) != learn
    assert torch.equal(images, original)


def test_token_prototypes_are_fixed():
    encoder, layer, tokens = nn.EmbeddingBag(9, 6), tk.TverskySimilarity(6, 19), torch.randint(9, (3, 4))
    with pytest.raises(TypeError, match="learn=False"):
        tk.explain.PrototypeClassifier(encoder, layer, tokens)
    model = tk.explain.PrototypeClassifier(encoder, layer, tokens, learn=False)
    assert model(tokens[:2]).shape == (2, 3)
    with pytest.raises(ValueError, match=r"inputs shaped \[4\]"):
        model(tokens[0])
