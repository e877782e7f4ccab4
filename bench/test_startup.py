"""Importing the library, and its first calls in a new process with and without compiled kernels on disk."""

import json
import os
import subprocess
import sys

import pytest

from bench.race import DEVICE

PROGRAM = """
import json, time, torch
def timed(call):
    start = time.perf_counter()
    out = call()
    if torch.cuda.is_initialized(): torch.cuda.synchronize()
    return out, time.perf_counter() - start
x = torch.randn({n}, {d}, device="{device}", requires_grad=True)
tk, importing = timed(lambda: __import__("tversky_kernels"))
layer = tk.TverskyProjection({d}, {m}, {k}, intersection="{intersection}", device="{device}")
out, forward = timed(lambda: layer(x))
_, backward = timed(out.sum().backward)
print(json.dumps({{"import, s": importing, "first forward, s": forward, "first backward, s": backward}}))
"""


@pytest.mark.parametrize(
    ("shape", "intersection"),
    [((256, 36, 20, 10), "product"), ((256, 36, 20, 10), "softmin"), ((256, 256, 512, 256), "product")],
    ids=str,
)
def test_first_calls(results, tmp_path, shape, intersection):
    program = PROGRAM.format(**dict(zip("ndkm", shape, strict=True)), intersection=intersection, device=DEVICE)
    caches = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path)}
    for state in "cold", "later":
        figures = json.loads(subprocess.check_output([sys.executable, "-c", program], env=caches))
        results("Start-up", f"{intersection}, {shape}, {state}", {"figures": figures})
