"""What a loss needs from each row of the logits scale·score + bias, without ever holding them all.

For a [N, d] and b [M, d] the result is [3, N]: each row's log-sum-exp, its logit at `target` (0 if that is outside
0..M−1), and its sum weighted by `spread` (0 without). Backward computes each block of logits again.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tversky_kernels import backends
from tversky_kernels.backends.base import Backend, Forward, Gradients, Needs, Scalars, accumulator, add
from tversky_kernels.ops.blocks import blocks
from tversky_kernels.ops.library import PLAN, SCALARS, kernel_op, pin_backend, run_backward, split_scalars
from tversky_kernels.ops.scores import as_outputs, dense, fake_gradients
from tversky_kernels.plan import Plan, make_plan

_INPUTS = f"Tensor a, Tensor b, Tensor? features, {SCALARS}, Tensor? bias, Tensor target, Tensor? spread"


def _column(
    backend: Backend, pa: Tensor, pb: Tensor, rows: list[slice], scalars: Scalars, bias: Tensor | None, plan: Plan
) -> Iterator[tuple[slice, Forward]]:
    for i in rows:
        logits, sums = backend.compare(pa[i], pb, scalars, bias, plan, accumulator(pa.dtype))
        yield i, Forward(logits, pa[i], pb, sums)


def _in_block(target: Tensor, j: slice) -> tuple[Tensor, Tensor]:
    """Each target's column in the block, safe to index with, and whether it is really there."""
    clamped = target.clamp(j.start, j.stop - 1)
    return (clamped - j.start).unsqueeze(1), clamped == target


def _fake_forward(a: Tensor, b: Tensor, features: Tensor | None, *_: Any) -> tuple[Tensor, ...]:
    pa, pb = (x.new_empty(0 if features is None else (x.shape[0], features.shape[0])) for x in (a, b))
    return a.new_empty((3, a.shape[0]), dtype=accumulator(a.dtype)), pa, pb


@kernel_op(f"_logit_sums({_INPUTS}, {PLAN}) -> (Tensor, Tensor, Tensor)", _fake_forward)
def forward_op(a: Tensor, b: Tensor, features: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    theta, alpha, beta, bias, target, spread, *options, name = rest
    backend, plan = backends.get(name, a.device), make_plan(*options)
    a, b, features, bias = dense(a, b, features, bias)
    out = a.new_zeros((3, len(a)), dtype=accumulator(a.dtype))
    log_total, picked, weighted = out
    log_total.fill_(-torch.inf)
    if len(a) == 0 or len(b) == 0:
        return out, *(p.zero_() for p in _fake_forward(a, b, features)[1:])
    pa, pb = backend.project(a, features), backend.project(b, features)
    rows, columns = blocks(len(a), len(b), pb.shape[1], backend.block_scores)
    for j in columns:
        column, inside = _in_block(target, j)
        for i, block in _column(
            backend, pa, pb[j], rows, (theta, alpha, beta), bias if bias is None else bias[j], plan
        ):
            picked[i] += torch.where(inside[i], block.out.gather(1, column[i]).squeeze(1), 0)
            if spread is not None:
                weighted[i] += block.out @ spread[j]
            log_total[i] = torch.logaddexp(log_total[i], _log_sum_exp_(block.out))
    return (out, a.new_empty(0), a.new_empty(0)) if features is None else (out, pa, pb)


def _log_sum_exp_(logits: Tensor) -> Tensor:
    """`torch.logsumexp` with no second block. A row of −inf, such as masked classes give, stays −inf."""
    peak = logits.amax(1, keepdim=True).nan_to_num_(neginf=0.0)
    return logits.sub_(peak).exp_().sum(1).log_().add_(peak.squeeze(1))


def _fake_backward(grad: Tensor, a: Tensor, b: Tensor, features: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    *needs, needs_bias = rest[9]
    return *fake_gradients(a, b, features, needs), grad.new_zeros(b.shape[0] if needs_bias else 0)


@kernel_op(
    f"_logit_sums_backward(Tensor grad, {_INPUTS}, Tensor out, Tensor pa, Tensor pb, bool[] needs, {PLAN})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _fake_backward,
)
def backward_op(grad: Tensor, a: Tensor, b: Tensor, features: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    if len(a) == 0 or len(b) == 0:
        return _fake_backward(grad, a, b, features, *rest)
    theta, alpha, beta, bias, target, spread, out, pa, pb, (*wanted, needs_bias), *options, name = rest
    backend, plan, scalars, needs = (
        backends.get(name, a.device),
        make_plan(*options),
        (theta, alpha, beta),
        Needs(*wanted),
    )
    a, b, features, bias, pa, pb = dense(a, b, features, bias, pa, pb)
    pa, pb = (a, b) if features is None else (pa, pb)
    inner = needs.of_projections
    by_total, by_picked, by_weighted = grad
    log_total = out[0].masked_fill(out[0].isneginf(), 0)  # a shard may hold masked classes only

    dpa = torch.zeros_like(pa, dtype=grad.dtype) if inner.a else None
    db = backend.empty(b.shape, b.dtype, b.device) if needs.b else None
    dbias, dfeatures, dscalars = grad.new_zeros(len(b) if needs_bias else 0), None, None
    rows, columns = blocks(len(a), len(b), pb.shape[1], backend.block_scores)
    for j in columns:
        (column, inside), dpb = _in_block(target, j), None
        at_target = torch.where(inside, by_picked, 0).unsqueeze(1)
        for i, block in _column(backend, pa, pb[j], rows, scalars, bias if bias is None else bias[j], plan):
            dlogits = block.out.sub_(log_total[i, None]).exp_().mul_(by_total[i, None])
            # One element a row, so a plain scatter does it, with no atomics.
            dlogits.scatter_(1, column[i], dlogits.gather(1, column[i]) + at_target[i])
            if spread is not None:
                dlogits.addr_(by_weighted[i], spread[j])
            if needs_bias:
                dbias[j] += dlogits.sum(0)
            by_block = backend.compare_backward(block, scalars, plan, inner, grad.dtype)
            add(None if dpa is None else dpa[i], by_block.a)
            dpb, dscalars = add(dpb, by_block.b), add(dscalars, by_block.scalars)
        of_prototypes, by_column = backend.project_backward(dpb, b[j], features, needs.b, needs.features)
        dfeatures = add(dfeatures, by_column)
        if db is not None:
            db[j] = of_prototypes  # type: ignore[assignment]
    da, by_inputs = backend.project_backward(dpa, a, features, needs.a, needs.features)
    return *as_outputs(Gradients(da, db, add(dfeatures, by_inputs), dscalars), a), dbias


class _LogitSums(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> Any:
        *tensors, plan, backend = inputs
        return forward_op(*tensors, *plan.options, backend)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        *tensors, ctx.plan, ctx.backend = inputs
        ctx.save_for_backward(*tensors, *output)
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad
        if grad is None:
            return (None,) * len(wanted)
        needs = [*wanted[:3], any(wanted[3:6]), wanted[6]]
        gradients = run_backward(backward_op, (grad, *saved), needs, *ctx.plan.options, ctx.backend)
        da, db, dfeatures, dscalars, dbias = (g if need else None for g, need in zip(gradients, needs, strict=True))
        return da, db, dfeatures, *split_scalars(dscalars, saved[3:6], wanted[3:6]), dbias, None, None, None, None


def logit_sums(
    a: Tensor,
    b: Tensor,
    features: Tensor | None,
    scalars: Scalars,
    bias: Tensor | None,
    target: Tensor,
    spread: Tensor | None,
    plan: Plan,
    backend: str,
) -> Tensor:
    return _LogitSums.apply(a, b, features, *scalars, bias, target, spread, plan, pin_backend(backend, a.device))[0]
