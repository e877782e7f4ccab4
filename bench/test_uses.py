"""The calls around the score, each against what a user would write, at a small size, a large one and ten times that."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import tversky_kernels as tk
from bench import folded, plain
from bench.problems import describe, stepper, tensors
from bench.race import DEVICE, Race, seconds

sizes = pytest.mark.parametrize("shape", [(19, 40, 28, 11), (310, 200, 330, 470), (3100, 200, 330, 4700)], ids=str)
TABLE = "Other uses"


def penalty(score):
    def loss(a, *rest):
        (slope,) = torch.autograd.grad(score(a, *rest).sum(), a, create_graph=True)
        return slope.square().sum() + 0 * sum(x.sum() for x in rest)

    return loss


def tangent(score):
    return lambda a, *rest: torch.func.jvp(lambda a: score(a, *rest), (a,), (a,))[1]


def race_of(name, shape):
    n, _, _, m = shape
    inputs = tensors(shape, torch.float32, name != "forward mode")
    if name == "class probabilities":
        target = torch.rand(n, m, device=DEVICE).softmax(1)
        calls = [lambda *x: tk.cross_entropy(*x[:3], target, *x[3:])]
        calls.append(lambda *x: F.cross_entropy(plain.similarity(*x), target))
    elif name == "vectors":
        calls = [lambda a, b, bank, *s: (tk.query_vectors(a, bank, *s), tk.target_vectors(b, bank))]
        calls.append(
            lambda a, b, bank, *s: (
                folded.query_vectors(plain.activate(a, bank), *s),
                folded.target_vectors(plain.activate(b, bank)),
            )
        )
    else:
        calls = map(penalty if name == "gradient penalty" else tangent, (tk.similarity, plain.similarity))
    ours, rival = (stepper(call, inputs) for call in calls)
    return Race(ours, {"plain": rival})


@sizes
@pytest.mark.parametrize("name", ["class probabilities", "vectors", "gradient penalty", "forward mode"])
def test_calls(enter, name, shape):
    enter(TABLE, describe(shape, torch.float32, name != "forward mode", name=name), race_of(name, shape))


class PlainHead(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer.scale * plain.similarity(x, self.layer.weight, self.layer.features, *self.layer.scalars())


@sizes
@pytest.mark.parametrize("name", ["exported", "exported, plain form", "onnxruntime"])
@pytest.mark.skipif(DEVICE != "cpu", reason="the runtimes here are for a CPU")
@torch.no_grad()
def test_exported(enter, name, shape):
    n, d, k, m = shape
    layer, x = tk.TverskyProjection(d, m, k).eval(), torch.randn(n, d)

    def exported(module):
        if name == "onnxruntime":
            onnxruntime = pytest.importorskip("onnxruntime")
            options = onnxruntime.SessionOptions()
            options.add_session_config_entry("session.force_spinning_stop", "1")  # or it slows the next entrant
            model = torch.onnx.export(module, (x,), input_names=["x"], verbose=False).model_proto
            return partial(onnxruntime.InferenceSession(model.SerializeToString(), options).run, None, {"x": x.numpy()})
        with tk.use_backend("cpu" if name == "exported" else "torch"):
            return partial(torch.export.export(module, (x,)).module(), x)

    race = Race(exported(layer), {"plain": exported(PlainHead(layer).eval())})
    enter(TABLE, describe(shape, torch.float32, False, name=name), race)


@sizes
def test_making_saving_and_loading(results, tmp_path, shape):
    _, d, _, m = shape
    linear, path = torch.nn.Linear(d, m), tmp_path / "layer.safetensors"
    make = partial(tk.from_linear, linear, F.layer_norm(torch.randn(2048, d), (d,)))
    layer = make()
    calls = {"`from_linear`": make, "`save`": partial(tk.save, layer, path), "`load`": partial(tk.load, path)}
    calls["`load_state_dict`"] = partial(layer.load_state_dict, layer.state_dict())
    figures = {f"{name}, ms": 1e3 * sorted(seconds(call) for _ in range(3))[1] for name, call in calls.items()}
    results("Making, saving and loading a layer", f"{d} inputs, {m:,} outputs", {"figures": figures})
