"""`torch.ops.tversky_kernels`, and the library under PyTorch's compilers and transforms."""

import pytest
import torch
from torch.func import functional_call, grad, jacrev, vmap

import reference
import tversky_kernels as tk
from tests.judge import KINDS, differentiate, label, problem, quarters
from tversky_kernels.backends.fallback import TorchBackend
from tversky_kernels.core.plan import make_plan

OPS = torch.ops.tversky_kernels
PLAN, FOLDED = make_plan(intersection="min", model="ratio").key, make_plan().key
models = pytest.mark.parametrize("model", reference.MODELS)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("name", ["similarity", "paired_similarity", "measures", "salience", "topk", "cross_entropy"])
def test_public_ops_pass_opcheck(name, monkeypatch):
    monkeypatch.setattr("tversky_kernels.ops.loss.holds_logits", lambda problem: False)
    a, b, features, *scalars = (x.requires_grad_() for x in problem(n=7, dtype=torch.float32))
    arguments = {
        "measures": (a, b, features),
        "salience": (a, features),
        "topk": (a.detach(), b.detach(), features.detach(), 3, *(s.detach() for s in scalars)),
        "cross_entropy": (a, b, features, torch.arange(7), *scalars),
    }.get(name, (a, b, features, *scalars))
    assert set(torch.library.opcheck(getattr(OPS, name), arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(("plan", "bank"), [(PLAN, True), (FOLDED, True), (FOLDED, False)])
def test_kernel_ops_match_their_fakes(path, plan, bank):
    a, b, features, *scalars = problem(n=3, m=2, dtype=torch.bfloat16)
    inputs, needs = (a, b, features if bank else None, *scalars, None, plan), (True, False, bank, True)
    out, *saved = (None if x.dtype == torch.bool else x for x in OPS._forward(*inputs, "auto", a.dtype, True))
    labelled = a, b, None, *inputs[3:], torch.arange(3), None
    for op, arguments in [
        (OPS._forward, (*inputs, "auto", a.dtype, True)),
        (OPS._forward, (*inputs, "auto", torch.float32, False)),
        (OPS._backward, (out, *inputs, *saved, *needs, "auto")),
        (OPS._sweep, (*labelled, None, *[False] * 5, "auto")),
        (OPS._sweep, (*labelled, torch.ones(4, 3), True, True, False, True, True, "auto")),
        (OPS._rank, (*inputs, 2, None, "auto")),
    ]:
        assert torch.library.opcheck(op, arguments, test_utils="test_faketensor") == {"test_faketensor": "SUCCESS"}


@pytest.mark.parametrize("options", KINDS, ids=label)
def test_the_op_is_the_function(options):
    inputs = problem()
    torch.testing.assert_close(
        differentiate(OPS.similarity, inputs, **options), differentiate(reference.similarity, inputs, **options)
    )


@models
def test_compile_with_dynamic_shapes(model):
    layer = tk.TverskyProjection(6, 7, 19, bias=True, model=model)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for call, rows in enumerate((3, 5, 11)):
        x = torch.randn(2, rows, 6)
        with torch._dynamo.config.patch(error_on_recompile=call > 0):
            got, expected = (
                torch.autograd.grad(f(x).square().sum(), list(layer.parameters())) for f in (compiled, layer)
            )
        torch.testing.assert_close(got, expected)


def test_every_function_compiles():
    def everything(a, b, features):
        prepared = tk.prepare(b, features)
        return (
            tk.cross_entropy(a, b, features, torch.arange(len(a)) % 7, 0.9, label_smoothing=0.1, z_loss=0.1)
            + tk.paired_similarity(a, b[0], features, normalize=True).sum()
            + tk.measures(a, b, features, intersection="max").common.sum()
            + tk.similarity(a, prepared, features).sum()
            + tk.topk(a, prepared, features, 2).values.sum()
            + tk.salience(a, features).sum()
        )

    inputs, compiled = problem()[:3], torch.compile(everything, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(differentiate(compiled, inputs), differentiate(everything, inputs))


@pytest.mark.parametrize("function", [tk.salience, OPS.salience], ids=["function", "op"])
def test_an_upgrade_retires_cached_graphs(function, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    x, bank = torch.ones(2, 3), torch.ones(4, 3)

    def compiled():
        torch.compiler.reset()
        with torch.compiler.config.patch(cache_key_tag=""):  # as a new process starts
            return torch.compile(lambda x: function(x, bank), fullgraph=True)(x).tolist()

    assert compiled() == [12, 12]
    monkeypatch.setattr("tversky_kernels.ops.projection.project", lambda x, *_: x)
    assert compiled() == [12, 12]  # the cache cannot see inside the op
    monkeypatch.setattr("tversky_kernels.ops.registry.REVISION", "upgraded")
    assert compiled() == [3, 3]


def test_compile_under_autocast():
    inputs = problem(dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        got, expected = (
            differentiate(f, inputs) for f in (torch.compile(tk.similarity, fullgraph=True), tk.similarity)
        )
    assert got[0].dtype == torch.bfloat16 and got[1].dtype == torch.float32
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict, tmp_path):
    layer, x = tk.TverskyProjection(6, 7, 19, model="ratio"), torch.randn(11, 6)
    program = torch.export.export(layer, (x[:3],), dynamic_shapes=({0: torch.export.Dim("rows")},), strict=strict)
    torch.export.save(program, tmp_path / "layer.pt2")
    loaded = torch.export.load(tmp_path / "layer.pt2")
    torch.testing.assert_close(differentiate(loaded.module(), [x]), differentiate(layer, [x]))
    torch.testing.assert_close(loaded.run_decompositions().module()(x), layer(x))


@models
@pytest.mark.parametrize("function", [tk.similarity, OPS.similarity], ids=["function", "op"])
def test_func_grad_and_jacobian(function, model):
    inputs = problem(n=3, m=2)
    for transform, reduce in (grad, torch.sum), (jacrev, torch.sin):
        got, expected = (
            transform(lambda *x, f=f, reduce=reduce: reduce(f(*x, model=model)), tuple(range(6)))(*inputs)
            for f in (function, reference.similarity)
        )
        torch.testing.assert_close(got, expected)


@models
@pytest.mark.parametrize("mapped", [(0,), (1,), (2,), (3,), (0, 1, 2)], ids=label)
def test_vmap(model, mapped):
    problems = zip(*(problem() for _ in range(3)), strict=True)
    inputs = [torch.stack(entries, 1) if index in mapped else entries[0] for index, entries in enumerate(problems)]
    axes = tuple(1 if index in mapped else None for index in range(6))
    got, expected = (differentiate(vmap(m.similarity, axes), inputs, model=model) for m in (tk, reference))
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("fused", [False, True])
def test_per_sample_gradients(logits, fused):
    layer, x, target = tk.TverskyProjection(6, 7, 19, bias=True), torch.randn(4, 6), torch.arange(4)

    def loss(parameters, x, target):
        if fused:
            return functional_call(layer, parameters, (x, target))
        return torch.nn.functional.cross_entropy(functional_call(layer, parameters, x), target)

    parameters = dict(layer.named_parameters())
    each = vmap(grad(loss), (None, 0, 0))(parameters, x, target)
    expected = torch.autograd.grad(loss(parameters, x[2], target[2]), list(parameters.values()))
    torch.testing.assert_close([gradients[2] for gradients in each.values()], list(expected))


def test_meta_tensors():
    out, *gradients = differentiate(tk.similarity, inputs := [x.to("meta") for x in problem()])
    assert out.shape == (9, 7) and [g.shape for g in gradients] == [x.shape for x in inputs]


@pytest.mark.parametrize("compiled", [False, True])
def test_backward_uses_the_backend_of_forward(compiled, monkeypatch):
    calls = []
    for name in "forward", "backward":
        method = getattr(TorchBackend, name)
        monkeypatch.setattr(TorchBackend, name, lambda *x, name=name, method=method: calls.append(name) or method(*x))
    function = torch.compile(tk.similarity, fullgraph=True, backend="aot_eager") if compiled else tk.similarity
    inputs = [x.requires_grad_() for x in problem()]
    by_default = function(*inputs)
    with tk.use_backend("torch"):
        by_name = function(*inputs)
        by_default.sum().backward()
    assert set(calls) == {"forward"}
    calls.clear()
    by_name.sum().backward()
    function(*inputs)
    assert set(calls) == {"backward"}


def test_a_named_backend_runs_or_raises():
    with pytest.raises(RuntimeError, match="'cpu' backend needs CPU tensors"):
        tk.backends.get("cpu", torch.device("cuda"))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("sizes", [(36, 10, 20), (512, 2048, 512)])
def test_cuda_graphs(logits, sizes):
    layer, x = tk.TverskyProjection(*sizes, device="cuda"), quarters(64, sizes[0], dtype=torch.float32).cuda()
    target = torch.randint(10, (64,), device="cuda")

    def step():
        return torch.autograd.grad(layer(x).sum() + layer(x, target), list(layer.parameters()))

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    x.neg_()
    graph.replay()
    torch.testing.assert_close(captured, step(), rtol=0, atol=0)
