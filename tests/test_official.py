"""`load_official` against the reference, set up by the table in docs/moving-over.md."""

import pytest
import torch

import reference
import tversky_kernels as tk

POOLED = ["min", "max", "gmean", "softmin"]
INTERSECTIONS = {"product": "product", "mean": "mean"} | {name: "pooled_" + name for name in POOLED}
DIFFERENCES = {"ignorematch": "ignorematch", "substractmatch": "pooled_subtractmatch"}
CONTRAST = {"similarity_model": "contrast", "normalize": False}


@pytest.fixture
def state():
    scalars = {"theta": 1.75, "alpha": -0.0625, "beta": 0.75}
    matrices = {"feature_bank.weight": torch.randn(9, 6), "prototypes.weight": torch.randn(4, 6)}
    return {name: torch.as_tensor(value).double() for name, value in (scalars | matrices).items()}


@pytest.mark.parametrize("model", ["contrast", "ratio"])
@pytest.mark.parametrize("difference", DIFFERENCES)
@pytest.mark.parametrize("intersection", INTERSECTIONS)
def test_outputs_and_gradients_follow_the_table(state, intersection, difference, model):
    x = torch.randn(5, 6, dtype=torch.float64, requires_grad=True)
    for normalize in (False, True):
        layer = tk.load_official(
            state,
            similarity_model=model,
            normalize=normalize,
            intersection_reduction=intersection,
            difference_reduction=difference,
        )
        common, a_only, b_only = reference.measures(
            x,
            state["prototypes.weight"],
            state["feature_bank.weight"],
            intersection=INTERSECTIONS[intersection],
            difference=DIFFERENCES[difference],
            normalize=normalize,
        )
        distinct = state["alpha"] * a_only + state["beta"] * b_only
        expected = state["theta"] * common - distinct if model == "contrast" else common / (common + distinct + 1)
        torch.testing.assert_close(layer(x), expected)
        torch.testing.assert_close(torch.autograd.grad(layer(x).sum(), x), torch.autograd.grad(expected.sum(), x))


def test_a_state_without_prototypes_is_a_similarity(state):
    projection = tk.load_official(state, similarity_model="ratio", normalize=False)
    prototypes = state.pop("prototypes.weight")
    layer = tk.load_official(state, similarity_model="ratio", normalize=False)
    x = torch.randn(5, 6, dtype=torch.float64)
    assert isinstance(layer, tk.TverskySimilarity)
    assert torch.equal(layer(x, prototypes), projection(x))


def test_training_leaves_the_checkpoint_and_a_ratios_theta_alone(state):
    before = {name: value.clone() for name, value in state.items()}
    layer = tk.load_official(state, similarity_model="ratio", normalize=False)
    layer(torch.randn(5, 6, dtype=torch.float64)).sum().backward()
    torch.optim.SGD(layer.parameters(), lr=0.1).step()
    assert layer.theta == 1
    assert layer.alpha != state["alpha"]
    torch.testing.assert_close(state, before, rtol=0, atol=0)


def test_a_prefix_picks_one_layer_of_a_model(state):
    whole = {"head." + name: value for name, value in state.items()} | {"body.weight": torch.ones(3)}
    assert torch.equal(tk.load_official(whole, prefix="head.", **CONTRAST).weight, state["prototypes.weight"])
    with pytest.raises(ValueError, match=r"prefix '': missing .*unexpected .*head\.alpha"):
        tk.load_official(whole, **CONTRAST)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("prototype.weight", torch.ones(4, 6)),
        ("prototypes.weight", torch.ones(4, 7)),
        ("feature_bank.weight", torch.ones(6)),
        ("alpha", torch.ones(2)),
    ],
)
def test_a_bad_entry_is_named(state, name, value):
    with pytest.raises(ValueError, match=name):
        tk.load_official(state | {name: value}, **CONTRAST)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("similarity_model", "cosine"),
        ("intersection_reduction", "pooled_min"),
        ("difference_reduction", "subtractmatch"),
    ],
)
def test_settings_take_only_the_authors_names(state, name, value):
    with pytest.raises(ValueError, match=f"{name} must be one of"):
        tk.load_official(state, **CONTRAST | {name: value})
