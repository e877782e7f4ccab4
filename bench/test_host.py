"""The host's time for a small training step on the Triton backend, against plain PyTorch's dispatch alone."""

import json
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tversky_kernels as tk
from bench import plain, stand_in
from bench.problems import stepper, tensors
from bench.race import DEVICE, seconds


def measure(folder: Path) -> dict[str, float]:
    """No kernel runs on the stand-in driver. The rival's tensors are 2 × 2, so that it computes next to nothing."""
    stand_in.install(folder)
    torch.set_num_threads(1)
    ours = stepper(tk.similarity, tensors((256, 36, 20, 10), torch.bfloat16, True))
    rival = stepper(plain.similarity, tensors((2, 2, 2, 2), torch.float32, True))
    with tk.use_backend("triton"):
        rounds = [(seconds(ours, 100), seconds(rival, 100)) for _ in range(60)]
    names = "ours, µs", "plain's dispatch, µs"
    return {name: 1e6 * statistics.median(times) for name, times in zip(names, zip(*rounds, strict=True), strict=True)}


@pytest.mark.skipif(DEVICE != "cpu", reason="a real GPU is timed whole")
def test_small_head(results, tmp_path):
    printed = subprocess.check_output([sys.executable, "-m", "bench.test_host", tmp_path])
    results("Host time on a stand-in driver", "default, (256, 36, 20, 10), training", {"figures": json.loads(printed)})


if __name__ == "__main__":
    print(json.dumps(measure(Path(sys.argv[1]))))
