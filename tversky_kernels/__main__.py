"""`python -m tversky_kernels`: check this installation against the plain PyTorch fallback, and time it."""

import argparse
import platform
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch
from torch import Tensor

import tversky_kernels as tk

Case = Callable[[], list[Tensor]]
TOLERANCE = 1e-4  # of the largest value, in float32


def _step(
    function: Callable[..., Tensor], shape: tuple[int, int, int, int], device: torch.device, **options: Any
) -> Case:
    n, d, k, m = shape
    # Multiples of ¼ project exactly, so both backends see the same sets.
    inputs = [torch.randint(-4, 5, (rows, d), device=device).div(4).requires_grad_() for rows in (n, m, k)]

    def step() -> list[Tensor]:
        out = function(*inputs, **options)
        return [out.detach(), *torch.autograd.grad(out.sum(), inputs)]

    return step


def _cases(device: torch.device) -> dict[str, Case]:
    scores, target = partial(_step, tk.similarity, device=device), torch.randint(4000, (256,), device=device)
    bits = tk.binary.pack(torch.rand(20_000, 1024, device=device) < 0.1)
    return {
        "small head": scores((256, 36, 20, 10)),
        "large layer": scores((512, 256, 512, 512)),
        "ratio model": scores((512, 256, 512, 512), model="ratio"),
        "min, subtractmatch": scores((128, 64, 256, 128), intersection="min", difference="subtractmatch"),
        "fused loss": _step(tk.cross_entropy, (256, 32, 128, 4000), device, target=target, scale=0.01),
        "binary top-k": lambda: [tk.binary.topk(bits[:16], bits, 10, model="ratio").values],
    }


def _milliseconds(case: Case) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        case()[-1].flatten()[0].item()  # waits for the device
        times.append(time.perf_counter() - start)
    return 1e3 * min(times)


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m tversky_kernels", description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args(arguments).device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    backend, failed = tk.backend_for(device), False
    print(f"tversky_kernels {tk.__version__}, Python {platform.python_version()}")
    print(", ".join(f"{package} {_version(package)}" for package in ("torch", "triton", "numba")))
    print(f"device {device} ({name}), {torch.get_num_threads()} threads, backend {backend!r}\n")
    print(f"{'':20}{'error':>10}{backend + ', ms':>14}{'fallback, ms':>14}")

    torch.manual_seed(0)
    for title, case in _cases(device).items():
        got, ours = case(), _milliseconds(case)
        with tk.use_backend("torch"):
            expected, fallback = case(), _milliseconds(case)
        error = torch.stack([(x - y).abs().max() / y.abs().max() for x, y in zip(got, expected, strict=True)]).max()
        agrees = bool(error <= TOLERANCE)
        failed |= not agrees
        print(f"{title:20}{error:>10.0e}{ours:>14.3f}{fallback:>14.3f}  {'ok' if agrees else 'WRONG'}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
