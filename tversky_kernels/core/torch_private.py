"""Every private PyTorch name that the library uses, each with the public route to take if a release drops it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

_CPU = torch.device("cpu")


def _find(path: str, otherwise: Any = None) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        return otherwise


def _variable(module: Any, name: str, otherwise: Callable[[], Any]) -> Callable[[], Any]:
    return (lambda: getattr(module, name)) if hasattr(module, name) else otherwise


@contextmanager
def _autocast_off() -> Iterator[None]:
    accelerator = torch.accelerator.current_accelerator() or torch.device("cpu")
    with torch.autocast("cpu", enabled=False), torch.autocast(accelerator.type, enabled=False):
        yield


no_autocast = _find("_C._DisableAutocast", _autocast_off)
_has_autocast = _find("_C._is_autocast_available", torch.amp.is_autocast_available)
_any_autocast = _find("_C._is_any_autocast_enabled", lambda: True)
is_jit_tracing = _find("_C._is_tracing", torch.jit.is_tracing)
assert_on_device = _find("_assert_async")
# PyTorch 2.11's compiler reads `is_exporting()` as always true.
is_exporting = _variable(torch.compiler, "_is_exporting_flag", torch.compiler.is_exporting)
onednn_linear = _find("ops.mkldnn._linear_pointwise.default")
has_avx512_bfloat16 = _find("cpu._is_avx512_bf16_supported", lambda: False)
# What compiled graphs allocate with. It takes half the time of `torch.empty`.
empty_strided_cpu = _find(
    "_C._dynamo.guards._empty_strided_cpu", lambda *layout: torch.empty(layout[0], dtype=layout[2], device="cpu")
)
EXTENSION_FILE = _find("_C.__file__")  # it links PyTorch's OpenMP

# Where these cannot be asked, the answer is the one that sends a call through the dispatcher.
under_transform = _find("_C._are_functorch_transforms_active", lambda: True)
dispatch_modes = _find("_C._len_torch_dispatch_stack", lambda: 0)
_is_subclass_like = _find("_C._dispatch_isTensorSubclassLike", lambda x: True)
_is_unwritten_zeros = _find("Tensor._is_zerotensor", lambda x: True)
_any_requires_grad = _find("_C._any_requires_grad", lambda *tensors: True)
_dual_level = _variable(torch.autograd.forward_ad, "_current_level", lambda: None)

next_node_number = _find("autograd._get_sequence_nr", lambda: 0)
_running_node = _find("_C._current_autograd_node", lambda: None)


def is_autocast(device: torch.device) -> bool:
    if device == _CPU and not _any_autocast():  # asking for a device's type takes longer
        return False
    return _has_autocast(device.type) and torch.is_autocast_enabled(device.type)


def apply_untransformed(function: Any) -> Callable[..., Any]:
    """An `autograd.Function`'s `apply`, without the part in Python that only serves `torch.func`."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def running_node_number() -> int | None:
    """Autograd numbers its nodes as they are made. This is the one whose backward is running, if any."""
    node = _running_node()
    return node._sequence_nr() if hasattr(node, "_sequence_nr") else None


def version_of(x: Tensor) -> int:
    """It counts most changes in place."""
    return 0 if x.is_inference() else getattr(x, "_version", 0)


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(getattr(module, "_forward_pre_hooks", True))


def output_hooks(module: torch.nn.Module) -> float:
    """How many hooks see the module's output."""
    return len(module._forward_hooks) if hasattr(module, "_forward_hooks") else float("inf")


def metadata_of(state: Any, prefix: str) -> dict[str, Any]:
    """Where a state dict keeps a module's version."""
    return getattr(state, "_metadata", {}).get(prefix.removesuffix("."), {})


def has_tangents(*tensors: Tensor | None) -> bool:
    """Whether forward-mode differentiation is under way."""
    if (level := _dual_level()) is not None:
        return level >= 0
    return any(x is not None and torch.autograd.forward_ad.unpack_dual(x).tangent is not None for x in tensors)


def is_ordinary(*tensors: Tensor | None) -> bool:
    """Whether nothing traces or transforms this call, so that a backend may run without the dispatcher's cost."""
    for x in tensors:
        # The memory of the last two kinds does not hold their values until the dispatcher writes them out.
        if x is not None and (_is_subclass_like(x) or x.is_meta or _is_unwritten_zeros(x) or x.is_neg()):
            return False
    return not (under_transform() or is_jit_tracing())


def is_differentiated(*tensors: Tensor | None) -> bool:
    return under_transform() or (torch.is_grad_enabled() and _any_requires_grad(*tensors))


def run_before_transforms(library: torch.library.Library, name: str, function: Callable[..., Any]) -> None:
    """`torch.func` can only transform an `autograd.Function` that it meets before its own dispatch begins."""
    with suppress(RuntimeError):
        library.impl(name, function, "FuncTorchDynamicLayerFrontMode")
