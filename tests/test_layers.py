import copy

import pytest
import torch
import torch.nn.functional as F

import reference
import tversky_kernels as tk


def expected_output(layer, x):
    return layer.scale * reference.similarity(x, layer.weight, layer.features, *layer.scalars(), model=layer.model)


def test_a_state_dict_has_the_released_names_and_shapes():
    shapes = {"features": (5, 3), "theta": (1,), "alpha": (1,), "beta": (1,)}
    for layer, own in [
        (tk.TverskySimilarity(3, 5), {}),
        (tk.TverskyProjection(3, 4, 5, bias=True), {"weight": (4, 3), "bias": (4,)}),
    ]:
        assert {name: tensor.shape for name, tensor in layer.state_dict().items()} == shapes | own


def test_default_scales():
    assert tk.TverskyProjection(3, 4, 16).scale == tk.TverskySimilarity(3, 16).scale == 0.25
    assert tk.TverskyProjection(3, 4, 16, model="ratio").scale == 16
    assert tk.TverskySimilarity(3, 16, model="ratio").scale == 1


@pytest.mark.parametrize("model", reference.MODELS)
def test_projection(backend, model):
    layer, x = (
        tk.TverskyProjection(6, 7, 19, bias=True, model=model, dtype=torch.float64),
        torch.randn(2, 3, 6).double(),
    )
    torch.nn.init.normal_(layer.bias)
    logits, target = expected_output(layer, x) + layer.bias, torch.randint(7, (2, 3))
    torch.testing.assert_close(layer(x), logits)
    torch.testing.assert_close(
        layer(x, target=target, reduction="sum"), F.cross_entropy(logits.mT, target, reduction="sum")
    )


def test_similarity_layer():
    layer, a, b = tk.TverskySimilarity(6, 19, normalize=True), torch.randn(4, 6), torch.randn(4, 6)
    scores = layer.scale * reference.similarity(a, b, layer.features, *layer.scalars(), normalize=True)
    torch.testing.assert_close(layer(a, b), scores)
    torch.testing.assert_close(layer.paired(a, b), scores.diagonal())
    torch.testing.assert_close(tuple(layer.topk(a, layer.prepare(b), 2)), tuple(scores.topk(2)))


def test_ratio_scalars_are_magnitudes_unless_signed():
    plain, signed = (tk.TverskySimilarity(3, 5, model="ratio", alpha=-0.25, signed=on) for on in (False, True))
    assert (plain.scalars()[1].item(), signed.scalars()[1].item()) == (0.25, -0.25)


def test_a_shared_bank_adds_its_gradients():
    first, second = (tk.TverskyProjection(6, 6, 19, straight_through=False).double() for _ in range(2))
    second.features, x = first.features, torch.randn(4, 6).double()
    outputs = second(first(x)), expected_output(second, expected_output(first, x))
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), first.features) for out in outputs))


def test_scores_are_never_stale():
    layer, x = tk.TverskyProjection(6, 7, 19).eval(), torch.randn(4, 6)
    with layer.prepared():
        twin = copy.deepcopy(layer)
    for change in (
        lambda layer: layer.weight.data.neg_(),
        lambda layer: layer.load_state_dict(tk.TverskyProjection(6, 7, 19).state_dict()),
        lambda layer: (layer(x).sum().backward(), torch.optim.Adam(layer.parameters(), 0.1, fused=True).step()),
    ):
        for each in layer, twin:
            change(each)
            torch.testing.assert_close(each(x), expected_output(each, x))


@pytest.mark.parametrize("keep", [[4, 0, 9], torch.arange(19) % 3 == 0], ids=["indices", "mask"])
def test_selected_features_keep_their_shares(keep):
    layer, x = tk.TverskyProjection(6, 7, 19), torch.randn(6)
    smaller, shares = layer.select_features(keep), tk.explain.prediction(layer, x, 2).total[keep]
    torch.testing.assert_close(tk.explain.prediction(smaller, x, 2).total, shares)
    torch.testing.assert_close(smaller(x)[2], shares.sum())
    assert (layer.num_features, smaller.num_features) == (19, len(shares)) and smaller.weight is not layer.weight
    for bad in [], [1, 1], [[1]]:
        with pytest.raises(ValueError, match="one or more different features"):
            layer.select_features(bad)


def test_the_wrong_width_names_in_features():
    with pytest.raises(ValueError, match=r"the input is \[4, 5\], but the layer has in_features=6"):
        tk.TverskyProjection(6, 7, 19)(torch.randn(4, 5))
    with pytest.raises(ValueError, match="in_features=6"):
        tk.TverskySimilarity(6, 19).topk(torch.randn(4, 6), torch.randn(4, 5), 1)


def test_bad_options_fail_at_construction():
    with pytest.raises(ValueError, match="num_features must be at least 1"):
        tk.TverskyProjection(3, 4, 0)
    with pytest.raises(ValueError, match="init must be one of"):
        tk.TverskySimilarity(3, 4, init="xavier")
    with pytest.raises(ValueError, match="difference"):
        tk.TverskySimilarity(3, 4, difference="substractmatch")
