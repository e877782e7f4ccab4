"""Starting a backend, and taking the next when one fails. Each is imported on first use, so the import costs little."""

import warnings
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import TypeVar

import torch

from tversky_kernels.backends.choice import AUTO, FASTEST, asked_for
from tversky_kernels.backends.pipeline import Backend
from tversky_kernels.backends.primitives import CannotStart
from tversky_kernels.core.options import check_choice
from tversky_kernels.core.torch_private import dispatch_modes

Result = TypeVar("Result")
_MODULES = {"triton": "triton.backend", "cpu": "cpu.backend", "torch": "fallback"}
_fastest: dict[torch.device, str] = {}


def backend_for(device: torch.device | str) -> str:
    """The name of the backend that a call on `device` would use here and now."""
    name, device = asked_for(AUTO), torch.device(device)
    if name == FASTEST and device.type == "cuda" and device.index is None and torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
    return _start_fastest(device) if name == FASTEST else name


def pinned(name: str) -> str:
    """Fix the choice, so that backward follows forward. A traced graph keeps "auto" and decides when it runs."""
    return name if dispatch_modes() or torch.compiler.is_compiling() else asked_for(name)


def get(name: str, device: torch.device) -> Backend:
    name = asked_for(name)
    return _load((_fastest.get(device) or _start_fastest(device)) if name == FASTEST else name, device)


def run(name: str, device: torch.device, job: Callable[[Backend], Result]) -> Result:
    """Kernels compile at first use, so a backend can fail at any call. One that was asked for by name then raises."""
    backend = get(name, device)
    try:
        return job(backend)
    except CannotStart as error:
        if asked_for(name) != FASTEST:
            raise
        _give_up(device, error)
    return job(get(name, device))


def _start_fastest(device: torch.device) -> str:
    if device not in _fastest:
        name = "cpu" if device.type == "cpu" else "torch"
        if device.type == "cuda" and find_spec("triton") and torch.cuda.get_device_capability(device) >= (8, 0):
            name = "triton"
        try:
            _load(name, device)
            _fastest[device] = name
        except CannotStart as error:
            _give_up(device, error)
    return _fastest[device]


def _give_up(device: torch.device, error: CannotStart) -> None:
    _fastest[device] = "torch"
    warnings.warn(f"{error}. Scores on {device} now come from the slower 'torch' backend", RuntimeWarning, stacklevel=2)


@cache
def _load(name: str, device: torch.device) -> Backend:
    check_choice("backend", name, _MODULES)
    try:
        return import_module(f"{__name__}.{_MODULES[name]}").load(device)
    except Exception as error:
        raise CannotStart(f"the {name!r} backend cannot be loaded: {error}") from error
