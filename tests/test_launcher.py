"""Launching: the real launcher on a stand-in driver, and the checks on interpreted launches."""

import shutil

import pytest
import torch

from tests.test_processes import python

triton = pytest.importorskip("triton")
tl = triton.language


@pytest.mark.skipif(torch.cuda.is_available() or not shutil.which("cc"), reason="stands in for a GPU, in C")
def test_a_repeated_call_skips_the_dispatch_and_launches_the_same(tmp_path):
    code = f"import pathlib; from tests.launcher_program import main; main(pathlib.Path({str(tmp_path)!r}))"
    assert python(code) == "alike\n"


@triton.jit
def copy_kernel(out, x, step):
    index = tl.program_id(0) * step + tl.arange(0, 4)
    tl.store(out + index, tl.load(x + index))


@pytest.mark.skipif(torch.cuda.is_available(), reason="checks the interpreter")
def test_interpreted_launches_are_checked():
    x, out = torch.ones(8), torch.zeros(2, 4)
    copy_kernel[(2,)](out, x, 4)
    assert out.all()
    for arguments, fault in [
        ((out, x[:7], 4), "out of bounds"),
        ((out[:, :3], x, 4), "out of bounds"),
        ((out, x, 3), "written twice"),
        ((x, x, 4), "both read and written"),
    ]:
        with pytest.raises(AssertionError, match=fault):
            copy_kernel[(2,)](*arguments)
