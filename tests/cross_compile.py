"""Compile the Triton backend's real launches for a GPU that is not here: `python -m tests.cross_compile 90`.

It prints one JSON record for each distinct kernel of each case. The tensors are on the meta device, so sizes cost
nothing. It is a program because Triton is either interpreted or compiled for a whole process.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from tversky_kernels import formulas
from tversky_kernels.backends.base import Needs
from tversky_kernels.backends.triton.backend import TritonBackend
from tversky_kernels.backends.triton.binary import TritonEngine
from tversky_kernels.backends.triton.launch import Hardware
from tversky_kernels.binary import Bits
from tversky_kernels.binary.engine import Weighting
from tversky_kernels.plan import make_plan

CARDS = {80: Hardware(163 << 10, 108), 89: Hardware(99 << 10, 128), 90: Hardware(227 << 10, 132)}
LARGE, SMALL, ODD = (4096, 768, 1024, 4096), (256, 36, 20, 10), (1001, 301, 515, 777)
BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64


class AbsentCard:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0


def step(
    backend, shape, dtype, intersection="product", difference="ignorematch", model="contrast", batch=(), backward=True
):
    n, d, k, m = shape
    sizes = (*batch, n, d), (*batch, m, d), (k, d), (1,), (m,)
    a, b, features, scalar, bias = (torch.empty(size, dtype=dtype, device="meta") for size in sizes)
    plan, scalars = make_plan(intersection, difference, model, 0.0, 0.5, model == "ratio"), (scalar,) * 3
    result = backend.forward(a, b, features, scalars, bias, plan, dtype, True)
    if backward:
        backend.backward(result, a, b, features, scalars, plan, Needs(True, True, True, True))


def binary(backend, n):
    words, counts = (
        torch.empty(100_000, 32, dtype=torch.int64, device="meta"),
        torch.empty(100_000, device="meta").int(),
    )
    bits = Bits(words, counts, 2048)
    TritonEngine(backend).similarity(bits[:n], bits, Weighting(1.0, 0.5, 0.5, formulas.RATIO), None)


CASES = {
    "large bfloat16": lambda backend: step(backend, LARGE, BF16),
    "large float32": lambda backend: step(backend, LARGE, F32),
    "small bfloat16": lambda backend: step(backend, SMALL, BF16),
    "small float64": lambda backend: step(backend, SMALL, F64, "gmean", "pooled_subtractmatch", "ratio"),
    "odd float16": lambda backend: step(backend, ODD, F16, model="ratio"),
    "minima bfloat16": lambda backend: step(backend, LARGE, BF16, "min", "subtractmatch"),
    "softmin bfloat16": lambda backend: step(backend, LARGE, BF16, "softmin", model="measures"),
    "small softmin bfloat16": lambda backend: step(backend, SMALL, BF16, "softmin", "subtractmatch"),
    "paired bfloat16": lambda backend: step(backend, (1, 64, 128, 1), BF16, batch=(4096,)),
    "huge bfloat16": lambda backend: step(backend, (1 << 16, 768, 1024, 1 << 17), BF16, "pooled_softmin"),
    "ones bfloat16": lambda backend: step(backend, (1, 1, 1, 1), BF16, "max", model="ratio"),
    "one row float32": lambda backend: step(backend, (1, 768, 1024, 1), F32, "max", model="ratio"),
    "small forward": lambda backend: step(backend, SMALL, BF16, backward=False),
    "many lengths": lambda backend: [step(backend, (n, *SMALL[1:]), BF16, backward=False) for n in range(1, 200)],
    "binary one": lambda backend: binary(backend, 1),
    "binary many": lambda backend: binary(backend, 1024),
}


def inspect(kernel):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    code = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(.*?);", listing)]
    jumps = [(int(text.split()[-1], 16), at) for at, text in code if re.fullmatch(r"BRA .*0x[0-9a-f]+ ?", text)]
    loops = [[text for at, text in code if start <= at <= end] for start, end in jumps if start < end]
    hot_loop = max(loops, key=len, default=[])
    return {
        "kernel": kernel.name,
        "shared": kernel.metadata.shared,
        "spilled": int(re.search(r"STACK:(\d+)", listing)[1]),
        "opcodes": sorted({text.split()[0].split(".")[0] for _, text in code}),
        "hot_loop": [text.split()[0] for text in hot_loop],
        "left_in_flight": [int(text.split()[-1], 16) for text in hot_loop if text.startswith("WARPGROUP.DEPBAR")],
    }


def main(capability, names):
    triton.runtime.driver.set_active(AbsentCard(capability))
    launches, run = [], triton.JITFunction.run
    triton.JITFunction.run = lambda self, *args, grid, warmup, **constants: launches.append(
        (run(self, *args, grid=grid, warmup=True, **constants), grid)
    )
    seen = {}
    for name in names:
        launches.clear()
        CASES[name](TritonBackend(CARDS[capability]))
        for kernel, grid in dict(launches).items():
            seen[kernel] = seen.get(kernel) or inspect(kernel)
            print(json.dumps({"case": name, "grid": grid, **seen[kernel]}))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:] or CASES)
