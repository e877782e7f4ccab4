"""The Triton kernels as the pipeline's primitives, with the single pass in front of them."""

import torch
from torch import Tensor

from tversky_kernels.backends.base import Backend, Forward, Scalars, accumulator, pairs_shape
from tversky_kernels.backends.triton import feature_sums, finish, operands, paired, single_pass
from tversky_kernels.backends.triton.launch import Hardware, hardware_of
from tversky_kernels.backends.triton.matmul import matmul
from tversky_kernels.plan import Plan


def _gradient_dtype(dtype: torch.dtype) -> torch.dtype:
    """The gradients of a ratio's sums, or of a mean loss's logits, are too small for float16."""
    return torch.float32 if dtype == torch.float16 else dtype


class TritonBackend(Backend):
    block_scores = 1 << 24

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware

    def forward(
        self,
        a: Tensor,
        b: Tensor,
        features: Tensor | None,
        scalars: Scalars,
        bias: Tensor | None,
        plan: Plan,
        dtype: torch.dtype,
        keep: bool,
    ) -> Forward:
        if single_pass.pays(a, b, features, self.hardware):
            return single_pass.forward(a, b, features, scalars, bias, plan, dtype, keep)
        return super().forward(a, b, features, scalars, bias, plan, dtype, keep)

    def compare(
        self, pa: Tensor, pb: Tensor, scalars: Scalars, bias: Tensor | None, plan: Plan, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None]:
        if single_pass.pays(pa, pb, None, self.hardware):
            result = single_pass.forward(pa, pb, None, scalars, bias, plan, dtype, True)
            return result.out, result.sums
        return super().compare(pa, pb, scalars, bias, plan, dtype)

    def pull(self, grad: Tensor, own: Tensor, other: Tensor, kind: int, scalars: Scalars, plan: Plan) -> Tensor:
        if single_pass.is_paired(own, other):
            return paired.pull(grad, own, other, kind, scalars)
        return super().pull(grad, own, other, kind, scalars, plan)

    def operand_dtype(self, dtype: torch.dtype, plan: Plan) -> torch.dtype:
        return dtype

    def as_operand(self, grad: Tensor, dtype: torch.dtype) -> Tensor:
        return grad if grad.dtype == dtype else grad.to(_gradient_dtype(dtype))

    def matmul(
        self, x: Tensor, y: Tensor, dtype: torch.dtype | None = None, scale: float = 1.0, bias: Tensor | None = None
    ) -> Tensor:
        out = x.new_empty(pairs_shape(x, y), dtype=dtype or accumulator(x.dtype))
        return matmul(out, x, y, scale, bias, self.hardware)

    def matmul_into(self, out: Tensor, x: Tensor, y: Tensor) -> None:
        matmul(out, x, y, 1.0, None, self.hardware)

    def operands(self, p: Tensor, kinds: tuple[int, ...], scalars: Scalars, plan: Plan) -> Tensor:
        return operands.operands(p, kinds, scalars)

    def chain(
        self, pulled: Tensor, p: Tensor, kind: int, dp: Tensor | None, scalars: Scalars, plan: Plan, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None]:
        out = p.new_empty(p.shape, dtype=dtype)
        return out, operands.chain(out, pulled, p, kind, dp, scalars, plan)

    def feature_sums(self, out: Tensor, pa: Tensor, pb: Tensor, kind: int) -> None:
        feature_sums.feature_sums(out, pa, pb, kind)

    def feature_sums_backward(self, grad: Tensor, own: Tensor, other: Tensor, kind: int) -> Tensor:
        return feature_sums.feature_sums_backward(grad, own, other, kind)

    def finish(self, sums: Tensor, scalars: Scalars, bias: Tensor | None, plan: Plan, dtype: torch.dtype) -> Tensor:
        out = sums.new_empty((*plan.output_axes, *sums.shape[1:]), dtype=dtype)
        return finish.finish(out, sums, scalars, bias, plan)

    def finish_backward(
        self, grad: Tensor, sums: Tensor, scalars: Scalars, plan: Plan, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None]:
        out = torch.empty_like(sums, dtype=_gradient_dtype(dtype))
        return out, finish.finish_backward(out, grad, sums, scalars, plan)


def load(device: torch.device) -> Backend:
    return TritonBackend(hardware_of(device))
