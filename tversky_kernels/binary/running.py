"""Where the binary functions run: on a backend's engine, away from compilers and autocast."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

from tversky_kernels import backends
from tversky_kernels.backends.binary import Engine
from tversky_kernels.backends.choice import AUTO, FASTEST, asked_for
from tversky_kernels.core.bits import Bits
from tversky_kernels.core.torch_private import no_autocast, under_transform

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def untraced(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Keep autocast, which would round the counts, and `torch.compile` out of a public function."""

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(call)(*args, **kwargs)
        with no_autocast():
            return function(*args, **kwargs)

    return call


def home_device() -> torch.device:
    """Where lists and arrays are compared, if no tensor says."""
    on_gpu = asked_for(AUTO) == "triton" and torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.get_default_device()


def run(device: torch.device, job: Callable[[Engine], Result], packing: bool = False) -> Result:
    """Host data is packed on the host, whatever backend will compare it."""
    name = FASTEST if packing and device.type == "cpu" and asked_for(AUTO) == "triton" else AUTO
    # Under `torch.func`, even new tensors are wrappers with no memory for a kernel to read.
    return backends.run("torch" if under_transform() else name, device, lambda backend: job(backend.binary()))


def indexed(bits: Bits) -> Bits:
    """On the host, and with the index that a search there would build."""
    bits = bits.to("cpu")
    if bits.counts.dim() == 1:
        run(bits.device, lambda engine: engine.build_index(bits), packing=True)
    return bits
