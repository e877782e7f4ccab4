"""The package as users get it, away from the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tversky_kernels import __main__ as self_check
from tversky_kernels.backends.cpu.binary import CpuEngine

ROOT = Path(__file__).parents[1]
PROGRAM = """
import torch, tversky_kernels as tk
print(tk.__file__, tk.similarity(torch.tensor([1.0, 3, 5, 0]), torch.tensor([[2.0, 1, 0, 4]]), None).item())
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_works_elsewhere(tmp_path, source):
    def pip(command, *arguments):
        options = "--quiet", "--no-deps", "--no-build-isolation"
        subprocess.run([sys.executable, "-m", "pip", command, *options, *arguments], check=True)

    if source == "wheel":
        pip("wheel", "--wheel-dir", tmp_path, ROOT)
    elif not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    site = tmp_path / "site"
    pip("install", "--target", site, next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}"))
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["tversky_kernels"]
    environment = os.environ | {"PYTHONPATH": str(site)}
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment, text=True)
    assert printed == f"{site / 'tversky_kernels' / '__init__.py'} 0.5\n"


def test_the_self_check_passes(capsys):
    assert self_check.main(["--device", "cpu"]) == 0
    printed = capsys.readouterr().out
    assert "backend 'cpu'" in printed and printed.count(" ok\n") == 6


def test_the_self_check_notices_a_wrong_kernel(monkeypatch, capsys):
    monkeypatch.setattr(CpuEngine, "topk", lambda self, whole, k, wanted: (torch.zeros(len(whole.u), k),) * 2)
    assert self_check.main(["--device", "cpu"]) == 1
    assert capsys.readouterr().out.count("WRONG") == 1
