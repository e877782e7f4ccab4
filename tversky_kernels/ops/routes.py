"""When a call takes the plain form in place of a backend."""

import sys

import torch
from torch import Tensor

from tversky_kernels.backends.choice import PLAIN
from tversky_kernels.core.torch_private import has_tangents


def is_making_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()  # importing it takes a while


def takes_plain_form(backend: str, *tensors: Tensor | None) -> bool:
    return backend == PLAIN or has_tangents(*tensors) or is_making_onnx()
