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
from tests.judge import assert_accurate, differentiate, problem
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


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_truncated_cache_is_compiled_again(tmp_path, monkeypatch, suffix):
    from tversky_kernels.backends.cpu import elementwise, settings
    from tversky_kernels.backends.cpu.simd.kernel import Kernel

    monkeypatch.setattr("numba.core.config.CACHE_DIR", str(tmp_path))
    x = torch.randn(16, 20)
    for kept in 0, 100, None:
        Kernel(elementwise.finish)(1, out := torch.empty(16, 20), x, None, settings.Settings(scale=2.0))
        assert torch.equal(out, 2 * x)
        (file,) = tmp_path.rglob(f"*.{suffix}")
        assert file.stat().st_size > 100
        file.write_bytes(file.read_bytes()[:kept])


@pytest.mark.parametrize("limit", [{"OMP_THREAD_LIMIT": "1"}, {"OMP_DYNAMIC": "true"}], ids=label)
def test_openmp_grants_fewer_threads_than_asked(limit):
    code = """
torch.set_num_threads(4 * len(__import__("os").sched_getaffinity(0)))
for dtype in torch.float32, torch.bfloat16:
    for backend in "cpu", "torch":
        for shape in (256, 32, 256, 500), (60, 32, 64, 60):
            inputs, results = problem(*shape, dtype), []
            for threads in 1, torch.get_num_threads():
                torch.set_num_threads(threads)
                with tk.use_backend(backend):
                    scores = differentiate(tk.similarity, inputs[:3], torch.ones(shape[0], shape[3]))
                    results.append([*scores, tk.prepare(*inputs[1:3]).projections, tk.salience(*inputs[:3:2])])
            torch.testing.assert_close(*results)
"""
    python(CHECK + code, **limit)


def test_importing_loads_no_compiler():
    code = "import sys, torch; had = set(sys.modules); import tversky_kernels; print(*set(sys.modules) - had)"
    assert not {"numba", "triton", "transformers", "matplotlib", "torch._dynamo"} & set(python(code).split())


def test_with_nowhere_to_cache_and_narrow_vectors():
    """As a read-only install on the oldest processor would run."""
    code = """
import numba.core.caching
numba.core.caching.CacheImpl._locator_classes = []
check()
every = torch.arange(-(2**15), 2**15).short().view(torch.float16)
finite, factors = every[every.isfinite()].abs()[:, None], torch.tensor([[1], [0.7], [3]]).half()
assert torch.equal(tk.similarity(finite, factors, None, 1, 0, 0), (finite.float() * factors.T).half())
assert_accurate(problem(dtype=torch.float16))
print(tk.binary.topk([1, 1, 0], [[1, 0, 0], [1, 1, 0]] * 600, 1, model="tanimoto").indices.item())
"""
    assert python(CHECK + code, NUMBA_CPU_NAME="generic") == "1\n"
