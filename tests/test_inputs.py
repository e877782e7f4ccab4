"""Shapes, layouts, dtypes and modes that break libraries of this kind."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import reference
import tversky_kernels as tk
from tests.judge import KINDS, assert_accurate, assert_agrees, differentiate, label, problem, quarters

some_kinds = pytest.mark.parametrize("options", KINDS[:3], ids=label)


@pytest.fixture
def library_products(force_single_pass, monkeypatch):
    force_single_pass(False)
    monkeypatch.setattr("tversky_kernels.backends.cpu.products.SHALLOW", 0)


@pytest.mark.parametrize("size", [1, 19, 63, 65, 257])
@pytest.mark.parametrize("axis", range(4))
def test_odd_sizes(path, axis, size):
    shape = [3, 4, 5, 2]
    shape[axis] = size
    assert_agrees("similarity", problem(*shape))
    if size <= 65 or "triton" not in path:
        assert_agrees("similarity", problem(*shape), intersection="min", model="ratio")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=label)
@pytest.mark.parametrize("options", KINDS[:2], ids=label)
def test_sizes_that_reach_the_matrix_library(two_threads, library_products, dtype, options):
    assert_accurate(problem(131, 14, 700, 150, dtype), **options)


@pytest.mark.parametrize("options", KINDS[:2], ids=label)
def test_the_rule_holds_for_long_sums_on_any_seed(library_products, options):
    for seed in range(20):
        torch.manual_seed(seed)
        assert_accurate(problem(24, 32, 2048, 24, torch.float32), **options)


def test_long_backward_sums(backend, library_products):
    assert_accurate(
        problem(2100, 24, 24, 24, torch.float32) if backend != "triton" else problem(1100, 4, 4, 3, torch.float32)
    )


def test_large_batches_of_large_products(library_products):
    inputs = problem(130, 4, 520, 130, torch.float32, batch=(2,))
    each = [
        differentiate(tk.similarity, [inputs[0][z], inputs[1][z], *inputs[2:]], torch.ones(130, 130)) for z in (0, 1)
    ]
    whole = differentiate(tk.similarity, inputs, torch.ones(2, 130, 130))
    torch.testing.assert_close(whole[:3], [torch.stack(pair) for pair in zip(*each, strict=True)][:3])


@pytest.mark.parametrize(("n", "m", "batch"), [(0, 3, ()), (3, 0, ()), (2, 3, (0,))])
@some_kinds
def test_empty_input(backend, n, m, batch, options):
    out, *gradients = differentiate(tk.similarity, inputs := problem(n=n, m=m, batch=batch), **options)
    assert out.shape == (*batch, n, m)
    torch.testing.assert_close(gradients, [torch.zeros_like(x) for x in inputs])


@some_kinds
def test_strided_inputs_and_gradient(path, options):
    a, b, features = quarters(6, 5).T, quarters(1, 6).expand(4, 6), quarters(22, 13)[::2, 1::2]
    inputs, upstream = [a, b, features, *quarters(3, 2).abs().add(1)[:, 1]], torch.ones((), dtype=torch.float64)
    got = differentiate(tk.similarity, inputs, upstream.expand(5, 4), **options)
    torch.testing.assert_close(got, differentiate(reference.similarity, inputs, upstream.repeat(5, 4), **options))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=label)
def test_autocast(path, dtype):
    inputs = problem(dtype=torch.float32)
    with torch.autocast(inputs[0].device.type, dtype):
        out, *gradients = differentiate(tk.similarity, inputs, model="ratio")
    low = differentiate(tk.similarity, [x.to(dtype) for x in inputs[:3]] + inputs[3:], model="ratio")
    assert out.dtype == dtype and torch.equal(out, low[0])
    torch.testing.assert_close(gradients, [x.float() for x in low[1:]], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=label)
def test_long_sums_neither_stall_nor_overflow(path, dtype):
    k = 16384
    a, b = torch.full((1, k), 4, dtype=dtype), torch.full((2, k), 4, dtype=dtype)
    b[1, ::2] = 0
    assert tk.similarity(a, b, None, 1, 4, 0, scale=1 / k).tolist() == [[16, 0]]
    if "triton" not in path or (dtype == torch.float16 and "once" in path):
        out, da, _ = differentiate(tk.similarity, [a, b, None], torch.ones(1, 2), alpha=4, model="ratio")
        assert out.tolist() == [[1, 0.5]] and da[0, :2].tolist() == [-1 / (8 * k), 1 / (8 * k)]


def test_a_zero_row_normalises_in_float16():
    a, b, features = problem(dtype=torch.float16)[:3]
    assert tk.similarity(a * 0, b, features, normalize=True).isfinite().all()


@some_kinds
def test_backward_repeats_bit_for_bit(path, options):
    inputs = [torch.randn_like(x).requires_grad_() for x in problem(dtype=torch.float32)]
    out, upstream = tk.similarity(*inputs, **options), torch.randn(9, 7)
    runs = [[out, *torch.autograd.grad(out, inputs, upstream, retain_graph=True)] for _ in range(2)]
    runs.append(
        differentiate(lambda *x: checkpoint(tk.similarity, *x, use_reentrant=False, **options), inputs, upstream)
    )
    for run in runs[1:]:
        torch.testing.assert_close(run, runs[0], rtol=0, atol=0)


@pytest.mark.parametrize("trained", range(6))
@pytest.mark.parametrize("model", reference.MODELS)
def test_all_but_one_input_frozen(path, trained, model):
    inputs = problem(n=3, m=2)
    leaf = inputs[trained].requires_grad_()
    got, expected = (torch.autograd.grad(m.similarity(*inputs, model=model).sum(), leaf) for m in (tk, reference))
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize(("trained", "products"), [((0, 1, 2, 3), 6), ((0,), 2), ((1,), 2), ((2,), 4), ((3,), 1)])
def test_frozen_inputs_skip_their_products(trained, products):
    inputs = [x.requires_grad_(index in trained) for index, x in enumerate(problem())]
    with tk.use_backend("torch"):
        loss = tk.similarity(*inputs).sum()
    with torch.profiler.profile() as profile:
        loss.backward()
    assert sum(event.name == "aten::addmm" for event in profile.events()) == products


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(path, mode):
    inputs = [x.requires_grad_() for x in problem()]
    with mode():
        out = tk.similarity(*inputs, model="ratio")
    assert not out.requires_grad
    torch.testing.assert_close(out, reference.similarity(*inputs, model="ratio"))


def test_one_tensor_in_every_role(path):
    x = quarters(6, 6)
    got, expected = (differentiate(lambda x, m=m: m.similarity(x, x, x, 1, 0.25), [x]) for m in (tk, reference))
    torch.testing.assert_close(got, expected)


def test_the_output_can_be_changed_in_place(path):
    got, expected = (
        differentiate(lambda *x, m=m: m.similarity(*x).relu_(), inputs)
        for inputs in [problem()[:3]]
        for m in (tk, reference)
    )
    torch.testing.assert_close(got, expected)


def test_tensors_whose_memory_does_not_hold_their_values(backend):
    a, b, features = problem()[:3]
    torch.testing.assert_close(tk.similarity(torch._neg_view(a), b, features), reference.similarity(-a, b, features))
    _, *gradients = differentiate(lambda *x: tk.similarity(*x).sgn(), [a, b, features])  # an unallocated zero gradient
    assert not any(gradient.any() for gradient in gradients)


def test_no_stale_memory_is_read(path):
    torch.use_deterministic_algorithms(True, warn_only=True)  # fills `empty` with NaN
    try:
        for options in KINDS:
            assert_agrees("similarity", problem(n=3, m=2), **options)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_more_than_two_billion_scores():
    a, b = quarters(70_000, 16, dtype=torch.bfloat16).cuda(), quarters(33_000, 16, dtype=torch.bfloat16).cuda()
    out = tk.similarity(a.requires_grad_(), b, None)
    (da,) = torch.autograd.grad(out.sum(), a)
    last = differentiate(reference.similarity, [a[-2:].double(), b.double(), None], torch.ones(2, len(b)))
    torch.testing.assert_close([out[-2:], da[-2:]], [x.bfloat16() for x in last[:2]])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one():
    assert_agrees("similarity", [x.to("cuda:1") for x in problem()])


X = torch.ones(3, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tk.similarity(X, X[:, :2], X), ValueError, "b has width 2, but a has width 4"),
        (lambda: tk.similarity(X, X, X.T), ValueError, "features has width 3"),
        (lambda: tk.similarity(X, X, X[0]), ValueError, r"features must be \[K, d\]"),
        (lambda: tk.similarity(X, X, X[:0]), ValueError, "K ≥ 1"),
        (lambda: tk.similarity(X, X[0], X), ValueError, r"b must be \[M, d\]"),
        (lambda: tk.similarity(X, X[None], X), ValueError, r"b must be \[M, d\]"),
        (lambda: tk.similarity(X, X.double(), X), TypeError, "b is torch.float64, but a is torch.float32"),
        (lambda: tk.similarity(X.long(), X, X), TypeError, "a must be float.*binary"),
        (lambda: tk.similarity(X, X.to("meta"), X), ValueError, "b is on meta"),
        (lambda: tk.similarity(X.numpy(), X, X), TypeError, "a must be a tensor"),
        (lambda: tk.similarity(X, X, X, X), ValueError, "theta must have one element"),
        (lambda: tk.similarity(X, X, X, alpha="1"), TypeError, "alpha must be a number"),
        (lambda: tk.similarity(X, X, X, bias=X[0]), ValueError, r"bias must be \[3\]"),
        (lambda: tk.similarity(X, X, X, scale=X[0, 0]), TypeError, "scale must be a number"),
        (lambda: tk.similarity(X, X, X, intersection="dot"), ValueError, "intersection must be one of 'product'"),
        (lambda: tk.similarity(X, X, X, model="measures"), ValueError, "model must be one of"),
        (lambda: tk.measures(X, X, X, difference="substractmatch"), ValueError, "'subtractmatch'.*'pooled_subtr"),
        (lambda: tk.paired_similarity(X, X[:2], X), ValueError, "must broadcast"),
        (lambda: tk.similarity(X, X, X, bias=[1, 2, 3]), TypeError, "bias must be a tensor"),
        (lambda: tk.topk(X, X, X, 2.0), TypeError, "k must be an integer"),
        (lambda: tk.salience(X, X.T), ValueError, "features has width 3, but x has width 4"),
        (lambda: tk.use_backend("gpu").__enter__(), ValueError, "backend must be one of"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@some_kinds
def test_a_saved_tensor_hook_may_change_strides(path, logits, options):
    def restrided(x):
        return torch.stack([x, x], -1)[..., 0]

    def both(*inputs):
        return tk.similarity(*inputs, **options) + tk.cross_entropy(*inputs[:3], torch.arange(9) % 7, **options)

    inputs = problem()
    with torch.autograd.graph.saved_tensors_hooks(torch.detach, restrided):
        got = differentiate(both, inputs)
    torch.testing.assert_close(got, differentiate(both, inputs))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_traced_layer_checks_each_input():
    layer, x = tk.TverskyProjection(32, 7, 19), torch.randn(3, 4, 32)
    traced = torch.jit.trace(layer, x[0])
    torch.testing.assert_close(traced(x), layer(x))
    with pytest.raises(RuntimeError, match="width"):
        traced(torch.randn(4, 8))


def test_a_freed_storage_is_an_error():
    a, b, features = problem()[:3]
    features.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage freed"):
        tk.similarity(a, b, features)


def test_a_scalar_on_the_cpu_goes_with_any_device():
    out = tk.similarity(*(x.to("meta") for x in problem()[:3]), torch.tensor(0.9))
    assert out.is_meta and out.shape == (9, 7)
