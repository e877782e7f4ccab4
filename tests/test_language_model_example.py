"""The quick mode of examples/language_model.py, in one process and in two."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("transformers")

EXAMPLE = str(Path(__file__).parents[1] / "examples" / "language_model.py")
TORCHRUN = "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"
RENDEZVOUS = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"


def table(*arguments):
    """The size of the vocabulary, and each model's perplexity, parameters, step time and peak memory."""
    on_one_cpu = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    result = subprocess.run([sys.executable, *arguments], env=os.environ | on_one_cpu, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    summary, _, *lines = result.stdout.replace(",", "").splitlines()
    rows = (line.rsplit(maxsplit=4) for line in lines)
    return int(summary.split()[-4]), {name: list(map(float, figures)) for name, *figures in rows}


def assert_all_learn(vocabulary, rows):
    assert list(rows) == ["linear", "Tversky head", "Tversky head and blocks"]
    assert all(1 <= perplexity < 0.75 * vocabulary and min(rest) > 0 for perplexity, *rest in rows.values())
    assert rows["Tversky head and blocks"][1] < rows["linear"][1] < rows["Tversky head"][1]


def test_python_on_the_default_text():
    assert_all_learn(*table(EXAMPLE, "--quick"))


def test_torchrun_on_a_named_file(tmp_path):
    (tmp_path / "text").write_text("the cat sat on a mat, and one dog ran off. " * 100)
    vocabulary, rows = table(*TORCHRUN, *RENDEZVOUS, EXAMPLE, "--quick", str(tmp_path / "text"))
    assert vocabulary == 14
    assert_all_learn(vocabulary, rows)
