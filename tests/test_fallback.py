"""Choosing a backend, and what happens when one cannot start."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import reference
import tversky_kernels as tk
from tests.judge import differentiate, problem
from tests.test_processes import CHECK, python
from tversky_kernels.backends.fallback import TorchBackend


def test_the_environment_chooses_for_every_thread():
    code = """
import concurrent.futures, sys, tversky_kernels as tk
print(concurrent.futures.ThreadPoolExecutor().submit(tk.backend_for, "cpu").result())
print(tk.salience(sys.modules["torch"].ones(2), None).item(), "numba" in sys.modules)
with tk.use_backend("cpu"): print(tk.backend_for("cpu"))
"""
    assert python(code, TVERSKY_BACKEND="torch").split() == ["torch", "2.0", "False", "cpu"]


def test_a_misspelt_choice_is_named():
    code = "try: import tversky_kernels\nexcept ValueError as error: print(error)"
    assert python(code, TVERSKY_BACKEND="cuda").startswith("TVERSKY_BACKEND must be one of")


def test_without_triton_or_numba():
    code = """
import warnings
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    check(), check()
print(*("numba" in str(warning.message) for warning in caught))
print(tk.backend_for("cpu"), tk.binary.similarity([1, 1], [1, 0]).item())
for name in "cpu", "triton":
    try:
        with tk.use_backend(name): check()
    except RuntimeError as error: print(str(error).split(":")[0])
"""
    assert python("import sys; sys.modules.update(numba=None, triton=None)" + CHECK + code).splitlines() == [
        "True",
        "torch 0.5",
        "the 'cpu' backend cannot be loaded",
        "the 'triton' backend cannot be loaded",
    ]


@pytest.mark.parametrize("failing", ["forward", "backward"])
def test_a_kernel_that_does_not_compile(force_single_pass, monkeypatch, failing):
    from tversky_kernels.backends.cpu.simd.kernel import Kernel

    def broken(team, *args):
        return object()

    monkeypatch.setattr("tversky_kernels.backends._fastest", {})
    force_single_pass(True)
    monkeypatch.setattr(f"tversky_kernels.backends.cpu.small.{failing}_kernel", lambda *_: Kernel(broken))
    inputs = problem()
    with tk.use_backend("cpu"), pytest.raises(RuntimeError, match="cannot compile a kernel"):
        differentiate(tk.similarity, inputs)
    with pytest.warns(RuntimeWarning, match="(?s)cannot compile a kernel.*'torch' backend") as caught:
        for _ in range(2):
            torch.testing.assert_close(*(differentiate(module.similarity, inputs) for module in (tk, reference)))
    assert len(caught) == 1 and tk.backend_for("cpu") == "torch"


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_on_its_own_backend_in_any_thread(monkeypatch, reentrant):
    calls, forward = [], TorchBackend.forward
    monkeypatch.setattr(TorchBackend, "forward", lambda *x: calls.append(1) or forward(*x))
    a, b = (x.requires_grad_() for x in problem()[:2])
    by_default = checkpoint(tk.similarity, a, b, None, use_reentrant=reentrant)
    with tk.use_backend("torch"):
        by_name = checkpoint(tk.similarity, a, b, None, use_reentrant=reentrant)
        by_default.sum().backward()
    assert len(calls) == 1
    with ThreadPoolExecutor(1) as pool:
        pool.submit(by_name.sum().backward).result()
    assert len(calls) == 2
