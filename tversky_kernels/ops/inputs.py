"""Checking what users pass, and bringing it to the form that the ops take."""

from numbers import Integral, Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tversky_kernels.core.plan import Plan
from tversky_kernels.core.torch_private import is_autocast
from tversky_kernels.core.values import Problem, accumulator

Scalar = float | Tensor
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(value).__name__}")


def check_floating(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.dtype not in DTYPES:
        hint = "" if tensor.is_floating_point() else ". For 0/1 vectors, see tversky_kernels.binary"
        raise TypeError(f"{name} must be float64, float32, bfloat16 or float16; got {tensor.dtype}{hint}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the input is on {device}")


def as_objects(features: Tensor | None, normalize: bool, **objects: Tensor) -> list[Any]:
    """The named objects and then the bank: checked, normalised, and in autocast's dtype if it is on."""
    if features is not None:
        if features.ndim != 2 or features.shape[0] == 0:
            raise ValueError(f"features must be [K, d] with K ≥ 1; got {list(features.shape)}")
        objects["features"] = features
    tensors: list[Any] = []
    for name, tensor in objects.items():
        if not tensor.ndim or not (width := tensor.shape[-1]):
            raise ValueError(f"{name} must be [..., d] with d ≥ 1; got {list(tensor.shape)}")
        if not tensors:
            first, device, first_width = name, tensor.device, width
            autocast = torch.get_autocast_dtype(device.type) if is_autocast(device) else None
        check_floating(name, tensor, device)
        if width != first_width:
            raise ValueError(f"{name} has width {width}, but {first} has width {first_width}")
        if normalize and name != "features":
            tensor = _unit(tensor)
        if autocast is not None and tensor.dtype != torch.float64:
            tensor = tensor.to(autocast)
        if tensors and tensor.dtype != tensors[0].dtype:
            raise TypeError(f"{name} is {tensor.dtype}, but {first} is {tensors[0].dtype}: cast one, or use autocast")
        tensors.append(tensor)
    return tensors if features is not None else [*tensors, None]


def _unit(x: Tensor) -> Tensor:
    # float16 cannot hold the floor under the norm, so a zero row would turn to NaN.
    return F.normalize(x.float(), dim=-1).half() if x.dtype == torch.float16 else F.normalize(x, dim=-1)


def as_scalars(like: Tensor, theta: Scalar, alpha: Scalar, beta: Scalar) -> tuple[Tensor, Tensor, Tensor]:
    return _as_scalar("theta", theta, like), _as_scalar("alpha", alpha, like), _as_scalar("beta", beta, like)


def _as_scalar(name: str, value: Scalar, like: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if not isinstance(value, (float, Real)):
        raise TypeError(f"{name} must be a number or a one-element tensor; got {type(value).__name__}")
    return torch.scalar_tensor(value, dtype=accumulator(like.dtype), device=like.device)


def _beside(name: str, scalar: Tensor, device: torch.device) -> Tensor:
    if scalar.dtype not in DTYPES or scalar.device != device:
        scalar = scalar.to(device) if scalar.is_cpu and scalar.dim() == 0 else scalar  # as PyTorch's own ops allow
        check_floating(name, scalar, device)
    if scalar.numel() != 1:
        raise ValueError(f"{name} must have one element; got shape {list(scalar.shape)}")
    return scalar


def check_where(where: Tensor | None, targets: int, device: torch.device) -> None:
    if where is not None and (where.dtype, where.shape, where.device) != (torch.bool, (targets,), device):
        got = f"{where.dtype} {list(where.shape)} on {where.device}"
        raise ValueError(f"where must be bool [{targets}] on {device}, one flag for each target; got {got}")


def check_per_class(name: str, vector: Tensor | None, classes: int, device: torch.device) -> None:
    if vector is not None:
        check_tensor(name, vector)
        check_floating(name, vector, device)
        if vector.shape != (classes,):
            raise ValueError(f"{name} must be [{classes}], one value for each row of b; got {list(vector.shape)}")


def as_problem(
    a: Tensor,
    b: Tensor,
    features: Tensor | None,
    theta: Tensor,
    alpha: Tensor,
    beta: Tensor,
    bias: Tensor | None,
    plan: Plan,
) -> Problem:
    """Checked, with a as [N, d] and b as [M, d], or both with one batch axis."""
    a, b, features = as_objects(features, plan.options.normalize, a=a, b=b)
    device = a.device
    theta, alpha, beta = _beside("theta", theta, device), _beside("alpha", alpha, device), _beside("beta", beta, device)
    if b.dim() == 2:
        a = a if a.dim() == 2 else a.reshape(-1, a.shape[-1])
    elif b.dim() > 2 and a.shape[:-2] == b.shape[:-2]:
        a, b = a.flatten(0, -3), b.flatten(0, -3)
    else:
        raise ValueError(
            f"b must be [M, d], or [*B, M, d] for an a of [*B, N, d]; got a {list(a.shape)} and b {list(b.shape)}"
        )
    if bias is not None:
        check_per_class("bias", bias, b.shape[-2], device)
        bias = bias if (bias.dtype == torch.float64) == (a.dtype == torch.float64) else bias.to(a.dtype)
    return Problem(a, b, features, theta, alpha, beta, bias, plan)


def check_k(k: int, targets: int) -> None:
    if not isinstance(k, (Integral, torch.SymInt)):
        raise TypeError(f"k must be an integer; got {type(k).__name__}")
    if not 0 <= k <= targets:
        raise ValueError(f"k must be from 0 to the number of targets, {targets}; got {k}")
