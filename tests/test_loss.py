import pytest
import torch
import torch.nn.functional as F

import reference
import tversky_kernels as tk
from tests.judge import KINDS, OPTIONS, differentiate, label, problem, quarters
from tversky_kernels.backends.pipeline import Backend


def targets(n, m):
    target = torch.randint(m, (n,))
    target[::4], target[1], target[2] = -100, 0, m - 1
    return target


def run(module, inputs, target, **options):
    """The inputs end with the bias."""
    return differentiate(lambda *x: module.cross_entropy(*x[:3], target, *x[3:6], bias=x[6], **options), inputs)


def assert_loss_agrees(inputs, target, **options):
    got, expected = (run(module, inputs, target, **options) for module in (tk, reference))
    torch.testing.assert_close(got, expected, rtol=1e-10, atol=1e-10, equal_nan=True)


@pytest.mark.parametrize("options", OPTIONS, ids=label)
def test_every_option(logits, options):
    assert_loss_agrees([*problem(), quarters(7)], targets(9, 7), scale=0.3, **options)


@pytest.mark.parametrize("options", KINDS, ids=label)
def test_across_blocks(small_blocks, options):
    inputs, extras = [*problem(18, 4, 6, 30), quarters(30)], {"label_smoothing": 0.1, "straight_through": True}
    assert_loss_agrees(inputs, targets(18, 30), reduction="none", scale=0.7, **extras, **options)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("extras", [{}, {"label_smoothing": 0.2}, {"z_loss": 0.1}], ids=label)
@pytest.mark.parametrize("weighted", [False, True])
def test_loss_options(logits, reduction, extras, weighted):
    inputs, weight = [quarters(2, 4, 6), *problem()[1:], None], quarters(7).abs() if weighted else None
    target = torch.randint(7, (2, 4))
    assert_loss_agrees(
        inputs, target, class_weight=weight, ignore_index=int(target[0, 0]), reduction=reduction, **extras
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("rows", [0, 3])
def test_no_target_counts(logits, backend, reduction, rows):
    assert_loss_agrees([*problem(n=rows), quarters(7)], torch.full((rows,), -100), reduction=reduction)


def test_no_bank_and_a_frozen_input(small_blocks):
    a, b, target = quarters(18, 5), quarters(30, 5).requires_grad_(), targets(18, 30)
    got, expected = (torch.autograd.grad(m.cross_entropy(a, b, None, target), b) for m in (tk, reference))
    torch.testing.assert_close(got, expected)


def test_huge_logits_and_masked_classes(small_blocks):
    bias = quarters(40)
    bias[:25] = -torch.inf
    assert_loss_agrees([*problem(18, 4, 6, 40), bias], torch.randint(25, 40, (18,)), scale=500.0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=label)
def test_as_accurate_as_the_plain_formulas(small_blocks, logits, dtype):
    inputs, target = [*problem(18, 6, 20, 40, dtype), quarters(40, dtype=dtype)], targets(18, 40)
    options = {"reduction": "none", "scale": 0.25}
    got, plain = (run(module, inputs, target, **options) for module in (tk, reference))
    exact = run(reference, [x.double() for x in inputs], target, **options)
    for index in 0, 1, 2, 3, 7:
        error, rival = ((result[index] - exact[index]).abs().max() for result in (got, plain))
        assert got[index].dtype == dtype
        assert error <= 2 * rival + 40**0.5 * torch.finfo(torch.float32).eps * exact[index].abs().max()


@pytest.mark.parametrize("options", KINDS[:3], ids=label)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=label)
def test_held_logits_are_as_wide_as_streamed_ones(path, monkeypatch, dtype, options):
    inputs, target, results = [*problem(dtype=dtype), None], targets(9, 7), []
    for held in True, False:
        monkeypatch.setattr("tversky_kernels.ops.loss.holds_logits", lambda problem, held=held: held)
        # The CPU's single pass is float32 throughout. The sweep never takes it, and so needs such input.
        given = [x if x is None or held or path != "cpu single pass" else x.float() for x in inputs]
        with torch.autocast(target.device.type, dtype, enabled=given[0].dtype == dtype):
            results.append(run(tk, given, target, **options)[0])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("z_loss", [0, 0.1])
def test_probabilities_as_the_target(backend, reduction, z_loss):
    inputs = [quarters(2, 4, 6), *problem()[1:3], torch.randn(2, 4, 7).double().softmax(-1)]
    options, weight = {"reduction": reduction, "label_smoothing": 0.1}, quarters(7).abs()

    def plain(a, b, features, target):
        logits = reference.similarity(a, b, features)
        loss = F.cross_entropy(logits.movedim(-1, 1), target.movedim(-1, 1), weight, **options)
        return loss + z_loss * {"mean": torch.mean, "sum": torch.sum, "none": torch.clone}[reduction](
            logits.logsumexp(-1) ** 2
        )

    got = differentiate(tk.cross_entropy, inputs, class_weight=weight, z_loss=z_loss, **options)
    torch.testing.assert_close(got, differentiate(plain, inputs))


def test_autocast_gives_a_float32_loss(logits):
    layer, x, target = tk.TverskyProjection(6, 7, 19), torch.randn(9, 6), targets(9, 7)
    with torch.autocast("cpu", torch.bfloat16):
        loss = layer(x, target=target)
    low = x.bfloat16(), layer.weight.bfloat16(), layer.features.bfloat16()
    assert loss.dtype == torch.float32
    assert loss.bfloat16() == tk.cross_entropy(*low, target, *layer.scalars(), scale=layer.scale)


@pytest.mark.parametrize(("reduction", "sweeps"), [("mean", 1), ("sum", 1), ("none", 2)])
def test_a_summed_loss_computes_its_logits_once(small_blocks, monkeypatch, reduction, sweeps):
    compare, rows = Backend.compare, []
    monkeypatch.setattr(Backend, "compare", lambda self, x, *more: rows.append(len(x.a)) or compare(self, x, *more))
    run(tk, [*problem(18, 4, 6, 30), None], torch.randint(30, (18,)), reduction=reduction)
    assert len(rows) > sweeps and sum(rows) == 18 * sweeps


@pytest.mark.parametrize("trained", [False, True])
def test_no_gradient_is_made_unless_wanted(small_blocks, monkeypatch, trained):
    inputs, target = [x.requires_grad_(trained) for x in problem(18, 4, 6, 30)[:3]], targets(18, 30)
    monkeypatch.delattr(Backend, "pull")
    with torch.set_grad_enabled(not trained):
        torch.testing.assert_close(tk.cross_entropy(*inputs, target), reference.cross_entropy(*inputs, target))


@pytest.mark.parametrize("trained", range(7))
@pytest.mark.parametrize("model", reference.MODELS)
def test_backward_runs_twice_for_any_one_input(small_blocks, trained, model):
    inputs, target = [*problem(9, 4, 6, 30), quarters(30)], targets(9, 30)
    leaf = inputs[trained].requires_grad_()
    losses = [m.cross_entropy(*inputs[:3], target, *inputs[3:6], bias=inputs[6], model=model) for m in (tk, reference)]
    for factor in 3, -0.5:
        torch.testing.assert_close(*(torch.autograd.grad(factor * loss, leaf, retain_graph=True) for loss in losses))


@pytest.mark.parametrize(
    ("reduction", "loss_scale", "weight"), [("mean", 1, 1), ("mean", 2**14, 2**-20), ("none", 2**-8, 2**18)]
)
def test_float16_keeps_small_probabilities_under_any_loss_scale(logits, backend, reduction, loss_scale, weight):
    """Each wrong class's share of the mean loss's gradient, 1 / (rows·classes), is subnormal in float16."""
    (n, m), gradients = (64, 2048), []
    a, b, target = quarters(n, 16).abs(), quarters(m, 16).abs(), torch.zeros(n, dtype=torch.int64)
    for module, dtype in (tk, torch.float16), (reference, torch.float64):
        leaf = b.to(dtype).requires_grad_()
        with torch.autocast(a.device.type, torch.float16, enabled=module is tk):
            loss = module.cross_entropy(a.to(dtype), leaf, None, target, reduction=reduction).mean()
        gradients.append(torch.autograd.grad(loss * weight * loss_scale, leaf)[0][1:].double())
    # Rounding the result to float16 costs half a unit, and each term's own rounding as much again.
    torch.testing.assert_close(*gradients, rtol=2**-9, atol=2**-24)


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_an_offset_common_to_all_classes_cancels(small_blocks, smoothing):
    inputs, target = problem(18, 4, 6, 30, torch.float32)[:3], targets(18, 30)
    bias = torch.full((30,), -1e9)
    expected = F.cross_entropy(tk.similarity(*inputs, bias=bias), target, label_smoothing=smoothing)
    torch.testing.assert_close(tk.cross_entropy(*inputs, target, bias=bias, label_smoothing=smoothing), expected)
    assert expected > 1


@pytest.mark.parametrize(
    ("target", "options", "error", "message"),
    [
        ([0, 7], {}, IndexError, "Target 7 is out of bounds"),
        ([0, -1], {}, IndexError, "Target -1 is out of bounds"),
        ([0.0, 1.0], {}, TypeError, "integer class indices"),
        ([0], {}, ValueError, r"target must be \[2\]"),
        ([0, 1], {"reduction": "max"}, ValueError, "reduction must be one of"),
        ([0, 1], {"label_smoothing": 2}, ValueError, "label_smoothing"),
        ([0, 1], {"class_weight": torch.ones(3)}, ValueError, r"class_weight must be \[7\]"),
    ],
)
def test_bad_input_is_named(logits, target, options, error, message):
    with pytest.raises(error, match=message):
        tk.cross_entropy(*problem(n=2)[:3], torch.tensor(target), **options)
