"""`PrototypeClassifier`'s scale: new models get usable logits, and stored ones keep theirs."""

import copy
import io
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tversky_kernels as tk

OPTIONS = {"ratio": {"model": "ratio"}, "scaled ratio": {"model": "ratio", "scale": 16}, "contrast": {}}


def classifier(kind, **options):
    layer = tk.TverskySimilarity(6, 19, **OPTIONS[kind])
    return tk.explain.PrototypeClassifier(nn.Linear(4, 6), layer, torch.randn(3, 4), **options)


def reloaded(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.fixture
def released():
    """From 0.1.0: inputs `x`, and for each kind of `classifier` the `model`, its `state` and its `logits`."""
    return torch.load(Path(__file__).parent / "golden" / "classifiers.pt", weights_only=False)


@pytest.mark.parametrize(("kind", "factor"), [("ratio", 16), ("scaled ratio", 1), ("contrast", 1)])
def test_only_an_unscaled_ratio_is_scaled_and_the_layer_is_left_alone(kind, factor):
    model, x = classifier(kind), torch.randn(5, 4)
    torch.testing.assert_close(model(x), factor * model.similarity(*model.encode(x)))
    assert model.similarity.scale == tk.TverskySimilarity(6, 19, **OPTIONS[kind]).scale


@pytest.mark.parametrize("scale", [None, 3])
@pytest.mark.parametrize("kind", OPTIONS)
def test_shares_are_of_the_logits(kind, scale):
    model, x = classifier(kind, scale=scale), torch.randn(5, 4)
    logits = model(x).detach()
    torch.testing.assert_close(model.explain(x).output, logits.amax(1))
    torch.testing.assert_close(model.explain(x, 0, versus=2).output, logits[:, 0] - logits[:, 2])


def test_a_ratio_layer_learns_to_be_sure():
    model, labels = classifier("ratio"), torch.arange(60) % 3
    x, optimizer = torch.eye(4)[labels] + 0.1 * torch.randn(60, 4), torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(60):
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(x), labels)).backward()
        optimizer.step()
    assert loss < 0.05  # logits in [0, 1] cannot get below 0.55


@pytest.mark.parametrize("kind", OPTIONS)
def test_released_models_keep_their_logits_through_every_later_save(released, kind):
    stored, from_state, from_new_state = (
        released[kind],
        nn.Sequential(classifier(kind)),
        nn.Sequential(classifier(kind)),
    )
    from_state[0].load_state_dict(stored["state"])
    from_new_state.load_state_dict(reloaded(from_state.state_dict()))
    assert list(from_state[0].state_dict()) == list(stored["state"])
    for model in (stored["model"], reloaded(stored["model"]), from_state, reloaded(from_state), from_new_state):
        torch.testing.assert_close(model(released["x"]), stored["logits"])


def test_new_models_keep_their_logits(released):
    model, x = classifier("ratio"), released["x"]
    others = classifier("ratio"), classifier("ratio", scale=16), released["ratio"]["model"]
    for other in others:
        other.load_state_dict(reloaded(model.state_dict()))
    for other in (*others, reloaded(model), copy.deepcopy(model)):
        torch.testing.assert_close(other(x), model(x))


def test_a_named_scale_is_never_replaced():
    model, state = classifier("ratio", scale=2), classifier("ratio").state_dict()
    with pytest.raises(RuntimeError, match=r"scale=16\.0 \(here 2\.0\)"):
        model.load_state_dict(state)
    model.load_state_dict(dict(state))
    assert model.scale == 2 and torch.equal(model.prototypes, state["prototypes"])


def test_a_state_dict_with_no_metadata_needs_its_scale_named(released, recwarn):
    stored, model = released["ratio"], classifier("ratio", scale=1)
    model.load_state_dict(dict(stored["state"]))
    torch.testing.assert_close(model(released["x"]), stored["logits"])
    assert not recwarn
    with pytest.warns(UserWarning, match="gets 16.*scale=1"):
        classifier("ratio").load_state_dict(dict(stored["state"]))


def test_a_partial_load_of_other_modules_leaves_the_scale():
    model = nn.Sequential(nn.Linear(4, 4), classifier("ratio"))
    model.load_state_dict(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3)).state_dict(), strict=False)
    assert model[1].scale == 16
