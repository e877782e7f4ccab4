"""Choosing a backend. Each is imported on first use, so that importing the library costs next to nothing."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Literal

import torch

from tversky_kernels.backends.pipeline import Backend
from tversky_kernels.core.options import check_choice
from tversky_kernels.core.torch_private import dispatch_modes

# In place of a backend's name: whatever `use_backend` says when the op runs, and the best for the tensors' device.
AUTO, FASTEST = "auto", "fastest"
_MODULES = {"triton": "triton.backend", "cpu": "cpu.backend", "torch": "fallback"}


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name = FASTEST


choice = _Choice()


@contextmanager
def use_backend(name: Literal["triton", "cpu", "torch"]) -> Iterator[None]:
    """Run this thread's calls in the block on one backend, which raises if it cannot serve them.

    "triton" is the GPU kernels, "cpu" the tuned CPU path, and "torch" plain PyTorch on any device.
    A backward pass uses the backend that its forward pass used, wherever it is called.
    """
    check_choice("backend", name, _MODULES)
    previous, choice.name = choice.name, name
    try:
        yield
    finally:
        choice.name = previous


def backend_for(device: torch.device | str) -> str:
    """The name of the backend that a call on `device` would use here and now."""
    return resolve(AUTO, torch.device(device))


def resolve(name: str, device: torch.device) -> str:
    name = choice.name if name == AUTO else name
    return _fastest(device) if name == FASTEST else name


def pinned(name: str, device: torch.device) -> str:
    """Fix the choice, so that backward follows forward. A traced graph keeps "auto" and decides when it runs."""
    return name if dispatch_modes() or torch.compiler.is_compiling() else resolve(name, device)


def get(name: str, device: torch.device) -> Backend:
    return _load(resolve(name, device), device)


@cache
def _fastest(device: torch.device) -> str:
    if device.type == "cpu" and find_spec("numba"):
        return "cpu"
    if device.type == "cuda" and find_spec("triton") and torch.cuda.get_device_capability(device) >= (8, 0):
        return "triton"
    return "torch"


@cache
def _load(name: str, device: torch.device) -> Backend:
    check_choice("backend", name, _MODULES)
    try:
        module = import_module(f"{__name__}.{_MODULES[name]}")
    except ImportError as error:
        raise RuntimeError(f"the {name!r} backend cannot be loaded: {error}") from error
    return module.load(device)
