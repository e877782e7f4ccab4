import os
from contextlib import contextmanager, nullcontext
from functools import cache
from importlib.util import find_spec
from inspect import unwrap

import pytest
import torch
from hypothesis import HealthCheck, settings

import tversky_kernels as tk

GPU = torch.cuda.is_available()
if not GPU and find_spec("triton"):
    os.environ["TRITON_INTERPRET"] = "1"
    from tests import checked_launches, interpreter

    interpreter.install()
    checked_launches.install()
if "PYTEST_XDIST_WORKER" in os.environ:
    # Workers already fill the cores. Tests of threading ask for threads themselves.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@contextmanager
def running_on(name):
    """New tensors go to the backend's device."""
    if name == "triton":
        pytest.importorskip("triton")
    with tk.use_backend(name), torch.device("cuda") if GPU and name != "cpu" else nullcontext():
        yield name


@pytest.fixture(params=["torch", "cpu", "triton"])
def backend(request):
    with running_on(request.param) as name:
        yield name


@pytest.fixture
def force_single_pass(monkeypatch):
    """Turns the CPU's single pass on or off for every shape."""
    from tversky_kernels.backends.cpu import small

    def force(single):
        monkeypatch.setattr(small, "pays", lambda *_: single)
        monkeypatch.setattr(small, "_launch", cache(unwrap(small._launch)))

    return force


@pytest.fixture(params=["torch", "cpu single pass", "cpu project once", "triton single pass", "triton project once"])
def path(request, monkeypatch, force_single_pass):
    """Each backend, forced down each of its paths whatever the shape."""
    single = "single" in request.param
    with running_on(request.param.split()[0]) as name:
        if name == "cpu":
            force_single_pass(single)
        elif name == "triton":
            from tversky_kernels.backends.triton import single_pass, single_pass_backward

            tile = single_pass.small_tile if single else lambda problem: None
            monkeypatch.setattr(single_pass, "tile_for", lambda problem, *_, **__: tile(problem))
            monkeypatch.setattr(single_pass_backward, "pays", lambda *_: single)
        yield request.param


@pytest.fixture
def two_threads(monkeypatch):
    """Even the smallest CPU kernel runs on two threads."""
    monkeypatch.setattr("tversky_kernels.backends.cpu.simd.openmp.PARALLEL_WORK", 0)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def small_blocks(backend, monkeypatch):
    """Makes the streaming ops cut even small problems into several blocks each way."""
    monkeypatch.setattr(type(tk.backends.get(backend, torch.empty(0).device)), "block_scores", 256)
    monkeypatch.setattr("tversky_kernels.core.blocks.NARROWEST", 16)
    monkeypatch.setattr("tversky_kernels.ops.loss.holds_logits", lambda problem: False)


@pytest.fixture(params=["streamed", "held"])
def logits(request, monkeypatch):
    """Both ways that the loss has with its logits."""
    monkeypatch.setattr("tversky_kernels.ops.loss.holds_logits", lambda problem: request.param == "held")
