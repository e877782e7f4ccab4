"""Threads, forks, and what a fresh interpreter needs."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import reference
import tversky_kernels as tk
from tests.judge import KINDS, assert_agrees, differentiate, label, problem

ROOT = Path(__file__).parents[1]
CHECK = """
import torch, reference, tversky_kernels as tk
from tests.judge import assert_accurate, problem
def check(): assert_accurate(problem(70, 12, 500, 70, torch.float32), intersection="min")
"""


def python(code, **environment):
    """Runs the code in a new process, which must end quietly."""
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | environment
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, env=variables, capture_output=True, text=True, timeout=240
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize("options", KINDS, ids=label)
@pytest.mark.parametrize("shape", [(1, 3, 300, 9), (9, 6, 19, 7), (300, 4, 130, 40), (300, 4, 30, 280)], ids=label)
def test_two_threads(two_threads, shape, options):
    inputs = problem(*shape)
    assert_agrees("similarity", inputs, straight_through=True, **options)
    torch.testing.assert_close(*(differentiate(tk.similarity, inputs, **options) for _ in range(2)), rtol=0, atol=0)
    assert torch.get_num_threads() == 2


def test_calls_from_several_python_threads(two_threads):
    problems = [problem(20 + size, 4, 50, 30) for size in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda inputs: differentiate(tk.similarity, inputs, intersection="min"), problems))
    for inputs, result in zip(problems, results, strict=True):
        torch.testing.assert_close(result, differentiate(reference.similarity, inputs, intersection="min"))


def test_a_backend_choice_stays_in_its_thread():
    with tk.use_backend("torch"), ThreadPoolExecutor(1) as pool:
        assert (tk.backend_for("cpu"), pool.submit(tk.backend_for, "cpu").result()) == ("torch", "cpu")


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")
def test_one_thread_is_honoured_and_forks_do_not_hang():
    code = """
import multiprocessing, os
torch.set_num_threads(1)
import numba, scipy.linalg  # their BLAS libraries start threads of their own
before = len(os.listdir("/proc/self/task"))
check()
assert len(os.listdir("/proc/self/task")) == before and torch.get_num_threads() == 1
torch.set_num_threads(2)
tk.similarity(*problem(70, 12, 500, 70, torch.float32), intersection="min")
def child():
    inputs = problem(70, 12, 500, 70, torch.float32)[:3]
    assert torch.equal(tk.similarity(*inputs, intersection="min"), reference.similarity(*inputs, intersection="min"))
process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
process.start()
process.join(100)
child()
print(process.exitcode)
"""
    assert python(CHECK + code) == "0\n"


def test_kernels_cached_by_different_processes_work_together(tmp_path):
    """Numba links cached code by name, and each process numbers its functions from the same start."""
    code = """
for name in {}:
    inputs = problem()[:3]
    torch.testing.assert_close(*(module.measures(*inputs, intersection=name)[0] for module in (tk, reference)))
"""
    for names in ["product"], ["min"], ["product", "min"]:
        python(CHECK + code.format(names), NUMBA_CACHE_DIR=str(tmp_path))


def test_importing_loads_no_compiler():
    code = "import sys, torch; had = set(sys.modules); import tversky_kernels; print(*set(sys.modules) - had)"
    assert not {"numba", "triton", "transformers", "matplotlib", "torch._dynamo"} & set(python(code).split())


def test_without_triton_or_numba():
    code = """
check()
print(tk.backend_for("cpu"), tk.binary.similarity([1, 1], [1, 0]).item())
for name in "cpu", "triton":
    try:
        with tk.use_backend(name): check()
    except RuntimeError as error: print(str(error).split(":")[0])
"""
    assert python("import sys; sys.modules.update(numba=None, triton=None)" + CHECK + code).splitlines() == [
        "torch 0.5",
        "the 'cpu' backend cannot be loaded",
        "the 'triton' backend cannot be loaded",
    ]


def test_with_nowhere_to_cache_and_narrow_vectors():
    """As a read-only install on the oldest processor would run."""
    code = """
import numba.core.caching
numba.core.caching.CacheImpl._locator_classes = []
check()
print(tk.binary.topk([1, 1, 0], [[1, 0, 0], [1, 1, 0]], 1).indices.item())
"""
    assert python(CHECK + code, NUMBA_CPU_NAME="generic") == "1\n"
