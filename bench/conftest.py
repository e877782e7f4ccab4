"""Running races under pytest-benchmark, and writing bench/results/<device>.json."""

import json
import os
import re
import subprocess
import time
from importlib.metadata import distributions
from pathlib import Path

import pytest
import torch

from bench import race as racing
from bench import roofline

RESULTS = Path(__file__).parent / "results"
PACKAGES = {
    "torch",
    "triton",
    "numba",
    "numpy",
    "rdkit",
    "fpsim2",
    "numkong",
    "faiss-cpu",
    "scipy",
    "pykeops",
    "transformers",
}
STARTED = time.monotonic()


def pytest_addoption(parser):
    parser.addoption("--seconds", type=float, default=float("inf"), help="skip the races that would start after this")
    parser.addoption("--results", type=Path, default=RESULTS, help="the folder to write results to")


def pytest_configure(config):
    config.addinivalue_line("markers", "headline: the races that have a target")


def pytest_runtest_setup(item):
    if time.monotonic() - STARTED > item.config.getoption("--seconds"):
        pytest.skip("out of time")


def _device_name():
    if racing.DEVICE == "cuda":
        return torch.cuda.get_device_name()
    from cpuinfo import get_cpu_info

    info = get_cpu_info()
    held_to = os.environ.get("ATEN_CPU_CAPABILITY")
    name = f"{info['brand_raw']} family {info.get('family')}, {torch.get_num_threads()} threads"
    return f"{name}, held to {held_to.upper()}" if held_to else name


@pytest.fixture(scope="session")
def results(request):
    """Cells by table and name. A partial run replaces only the cells that it measures."""
    device = _device_name()
    path = request.config.getoption("--results") / f"{re.sub(r'[^a-z0-9]+', '-', device.lower())}.json"
    tables = json.loads(path.read_text())["tables"] if path.exists() else {}
    commit = subprocess.run("git rev-parse --short HEAD", shell=True, capture_output=True, text=True).stdout.strip()
    versions = {d.name: d.version for d in distributions() if d.name.lower() in PACKAGES}
    header = {"device": device, "versions": versions, "commit": commit, "ceilings": roofline.ceilings()}

    def record(table, name, cell):
        tables.setdefault(table, {})[name] = cell | {"commit": commit}
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(header | {"tables": tables}, indent=1, ensure_ascii=False) + "\n")

    return record


@pytest.fixture
def enter(benchmark, results):
    """`enter(table, name, race, target)` runs a race and records it. A missed target is reported, not failed."""
    torch.manual_seed(0)
    torch.compiler.reset()

    def run(table, name, race, target=None):
        cell = racing.run(race, benchmark) | {"target": target}
        if race.work:
            cell["roofline_seconds"] = roofline.least_seconds(race.work)
        benchmark.extra_info.update(cell)
        results(table, name, cell)
        print(f"\n{name}:", {entrant: time and f"{time * 1e3:.4g} ms" for entrant, time in cell["seconds"].items()})
        if target:
            best = min(cell["seconds"][rival] or float("inf") for rival in cell["rivals"])
            print(f"{best / cell['seconds']['ours']:.2f}× the best rival; the target is {target:.2g}×")

    return run
