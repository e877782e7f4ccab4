"""Projections that were made once never stand in for weights that have changed, or that need a gradient."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.utils import parametrize, prune

import tversky_kernels as tk
from tests.judge import differentiate
from tests.test_layers import expected_output


@pytest.fixture
def head():
    return tk.TverskyProjection(6, 7, 19, straight_through=False).double()


X = torch.arange(24.0).double().sin().view(4, 6)


def assert_current(layer):
    with torch.no_grad():
        torch.testing.assert_close(layer(X), expected_output(layer, X))


def test_a_block_projects_the_prototypes_once(head, monkeypatch):
    given, similarity = [], tk.functional.similarity
    monkeypatch.setattr(tk.functional, "similarity", lambda a, b, *x, **y: given.append(b) or similarity(a, b, *x, **y))
    with head.prepared():
        assert_current(head), assert_current(head)
    assert_current(head)
    assert isinstance(given[0], tk.Prepared) and given[1] is given[0] and given[2] is head.weight


def test_overlapping_blocks_leave_no_trace(head):
    first, second, before = head.prepared(), head.prepared(), pickle.dumps(head)
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None), second.__exit__(None, None, None)
    assert pickle.dumps(head) == before
    head.weight.data.neg_()
    assert_current(head)


def test_other_threads_and_copies_do_not_see_a_block(head):
    with head.prepared(), ThreadPoolExecutor(1) as pool:
        head.weight.data.neg_()
        pool.submit(assert_current, head).result()
        assert_current(copy.deepcopy(head))


@pytest.mark.parametrize("fused", [False, True])
def test_a_block_gives_the_usual_gradients(head, fused):
    def gradients():
        return torch.autograd.grad(head(X, torch.arange(4)) if fused else head(X).sum(), list(head.parameters()))

    expected = gradients()
    with head.prepared():
        torch.testing.assert_close(gradients(), expected)


@pytest.mark.parametrize("name", ["weight", "features"])
@pytest.mark.parametrize(
    "change",
    [
        lambda layer, name: getattr(layer, name).neg_(),
        lambda layer, name: setattr(layer, name, torch.nn.Parameter(-getattr(layer, name))),
        lambda layer, name: prune.l1_unstructured(layer, name, 0.5),
        lambda layer, name: parametrize.register_parametrization(layer, name, torch.nn.Tanh()),
        lambda layer, name: layer.register_forward_pre_hook(lambda *_: (getattr(layer, name).data.neg_(), None)[1]),
    ],
    ids=["in place", "assigned", "pruned", "parametrised", "hooked"],
)
@pytest.mark.parametrize("inside", [False, True])
def test_a_block_follows_what_changes_the_weights(head, name, change, inside):
    with torch.no_grad():
        inside or change(head, name)
        with head.prepared():
            inside and change(head, name)
            assert_current(head)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("change", ["step", "data", "another layer"])
def test_a_layer_refuses_targets_of_another_bank(change, compiled):
    layer, x = tk.TverskySimilarity(6, 19), X.float()
    targets = (tk.TverskySimilarity(6, 19) if change == "another layer" else layer).prepare(x)
    if change == "step":
        layer(x, x).sum().backward()
        torch.optim.Adam(layer.parameters(), fused=True).step()
    elif change == "data":
        layer.features.data[-1, -1] += 0.01
    for call in layer, layer.paired, lambda a, b: layer.topk(a, b, 1), lambda a, b: layer.target_vectors(b):
        torch.compiler.reset()
        with pytest.raises(RuntimeError if compiled else ValueError, match="prepare it again"):
            (torch.compile(call, backend="eager", fullgraph=True) if compiled else call)(x, targets)


def test_targets_stay_good_while_the_bank_does():
    layer, x = tk.TverskySimilarity(6, 19), X.float()
    targets, twin = layer.prepare(x), copy.deepcopy(layer)
    twin.alpha.data += 1
    torch.testing.assert_close(*(differentiate(lambda a, b=b: twin(a, b), [x]) for b in (targets, x)))
    with torch.autocast("cpu"):
        torch.testing.assert_close(layer(x, layer.prepare(x)), layer(x, x), rtol=0.05, atol=0.05)
