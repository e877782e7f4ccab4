"""What goes through the plain form: second derivatives, forward mode, and programs that need no library."""

import onnxruntime
import pytest
import torch
from torch.func import grad, hessian, jvp

import reference
import tversky_kernels as tk
from tests.judge import KINDS, OPTIONS, differentiate, label, problem, quarters
from tests.test_processes import python
from tests.test_vectors import inner_products


def penalty_gradients(function, inputs, **options):
    leaves = [x.detach().requires_grad_() for x in inputs]
    first = torch.autograd.grad(function(*leaves, **options).sin().sum(), leaves, create_graph=True)
    return torch.autograd.grad(sum(x.square().sum() for x in first), leaves)


def smooth_problem():
    return [torch.randn_like(x) for x in problem(3, 4, 6, 5)[:3]] + problem()[3:]


@pytest.mark.parametrize("options", OPTIONS, ids=label)
def test_the_plain_form_keeps_every_convention(options):
    inputs = problem(n=5, m=4, k=11)
    inputs[0][0], inputs[1][0], inputs[1][1] = 0, 0, inputs[0][1]  # empty sets, and a pair that ties everywhere
    got = differentiate(torch.ops.tversky_kernels.similarity, inputs, backend="plain", straight_through=True, **options)
    torch.testing.assert_close(got, differentiate(reference.similarity, inputs, straight_through=True, **options))


@pytest.mark.parametrize("options", KINDS, ids=label)
def test_gradient_penalties(backend, options):
    inputs = smooth_problem()
    torch.testing.assert_close(*(penalty_gradients(m.similarity, inputs, **options) for m in (tk, reference)))


@pytest.mark.parametrize("options", OPTIONS[::7], ids=label)
def test_second_derivatives_match_differences(options):
    inputs = [x.requires_grad_() for x in smooth_problem()]
    assert torch.autograd.gradgradcheck(
        lambda *x: tk.similarity(*x, smoothing=2.0, **options), inputs, fast_mode=True, check_fwd_over_rev=True
    )


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_penalties_through_the_loss(backend, logits, reduction):
    inputs, options = smooth_problem(), {"reduction": reduction, "label_smoothing": 0.1, "z_loss": 0.1}
    target = torch.tensor([0, -100, 4])
    got, expected = (
        penalty_gradients(lambda *x, m=m: m.cross_entropy(*x[:3], target, *x[3:], **options), inputs)
        for m in (tk, reference)
    )
    torch.testing.assert_close(got, expected)


def test_penalties_through_vectors_and_salience(backend):
    inputs = smooth_problem()
    torch.testing.assert_close(*(penalty_gradients(f, inputs) for f in (inner_products, reference.similarity)))
    torch.testing.assert_close(*(penalty_gradients(m.salience, inputs[:3:2]) for m in (tk, reference)))


@pytest.mark.parametrize("options", KINDS, ids=label)
def test_forward_mode(backend, options):
    inputs, tangents, target = tuple(smooth_problem()), tuple(smooth_problem()), torch.arange(3)
    for call in (
        lambda m: jvp(lambda *x: m.similarity(*x, **options), inputs, tangents),
        lambda m: jvp(lambda *x: m.cross_entropy(*x[:3], target, *x[3:], **options), inputs, tangents),
        lambda m: hessian(lambda a: m.similarity(a, *inputs[1:], **options).square().sum())(inputs[0]),
        lambda m: grad(lambda b: grad(lambda a: m.similarity(a, b, *inputs[2:]).sum())(inputs[0]).norm())(inputs[1]),
    ):
        torch.testing.assert_close(call(tk), call(reference))


def test_first_derivatives_stay_fused(monkeypatch):
    monkeypatch.delattr("tversky_kernels.core.plain.scores")
    a, *others = problem()
    expected = grad(lambda a: reference.similarity(a, *others).sum())(a)
    torch.testing.assert_close(grad(lambda a: tk.similarity(a, *others).sum())(a), expected)
    out = tk.similarity(a.requires_grad_(), *others).sum()
    torch.testing.assert_close(torch.autograd.grad(out, a, create_graph=True)[0], expected)


class Everything(torch.nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.heads = torch.nn.ModuleList(tk.TverskyProjection(6, 7, 19, bias=True, **options) for options in settings)
        self.compare = tk.TverskySimilarity(6, 19)
        for parameter in self.parameters():
            if parameter.numel() > 1:
                parameter.data = quarters(*parameter.shape, dtype=torch.float32)

    def forward(self, x):
        compare, targets = self.compare, self.heads[0].weight
        others = compare.paired(x, -x), compare.query_vectors(x), tk.salience(x, targets), *compare.topk(x, targets, 2)
        return torch.stack([head(x) for head in self.heads]), *others


ROWS = ({0: torch.export.Dim("rows")},)


def test_onnx_for_every_setting_with_any_batch(tmp_path):
    # Each intersection, difference and model is exported by itself, so their pairings add nothing.
    settings = [{"intersection": name} for name in reference.INTERSECTIONS] + [{"normalize": True, "model": "ratio"}]
    settings += [{"difference": name, "model": "ratio", "smoothing": 0.5} for name in reference.DIFFERENCES]
    model, x = Everything(settings).eval(), quarters(11, 6, dtype=torch.float32)
    model.heads[len(reference.INTERSECTIONS)].reset_parameters()  # unit vectors project inexactly, so no zeros
    torch.onnx.export(model, (x[:3],), tmp_path / "model.onnx", dynamic_shapes=ROWS, verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for batch in x, x[:1]:
        torch.testing.assert_close(list(map(torch.tensor, session.run(None, {"x": batch.numpy()}))), list(model(batch)))


@pytest.mark.parametrize("strict", [False, True])
def test_a_program_exported_on_the_torch_backend_needs_no_library(tmp_path, strict):
    model, x = Everything(KINDS[:3]), quarters(11, 6, dtype=torch.float32)
    with tk.use_backend("torch"):
        program = torch.export.export(model, (x[:3],), dynamic_shapes=ROWS, strict=strict)
    assert "ops.tversky_kernels" not in program.graph_module.code
    torch.testing.assert_close(*(differentiate(lambda x, f=f: f(x)[0], [x]) for f in (program.module(), model)))
    if not strict:
        torch.export.save(program, tmp_path / "model.pt2")
        torch.save((x, [y.detach() for y in model(x)]), tmp_path / "expected.pt")
        code = f"""
import sys, torch, warnings
sys.modules["tversky_kernels"] = None
warnings.simplefilter("ignore")
x, expected = torch.load({str(tmp_path / "expected.pt")!r})
torch.testing.assert_close(torch.export.load({str(tmp_path / "model.pt2")!r}).module()(x), expected)
"""
        python(code)
