"""Compile the Triton backend's real launches for a GPU that is not here: `python -m tests.cross_compile 90`.

It prints one JSON record for each distinct kernel of each case. The tensors are on the meta device, so sizes cost
nothing. It is a program because Triton is either interpreted or compiled for a whole process.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget

import tversky_kernels as tk
from bench.counting import on_card
from tversky_kernels.backends.triton.launch import Hardware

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


def meta(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def step(shape, dtype=BF16, function=tk.similarity, batch=(), backward=True, **options):
    n, d, k, m = shape
    inputs = [meta(*size, dtype=dtype).requires_grad_(backward) for size in ((*batch, n, d), (*batch, m, d), (k, d))]
    scalars = {name: meta(1, dtype=dtype).requires_grad_(backward) for name in ("theta", "alpha", "beta")}
    if function is tk.measures:
        out = torch.stack(function(*inputs, **options))
    else:
        out = function(*inputs, **scalars, bias=meta(m, dtype=dtype), scale=0.5, **options)
    if backward:
        out.backward(torch.empty_like(out))


def loss(dtype, **options):
    step((2048, 768, 1024, 50257), dtype, tk.cross_entropy, target=meta(2048, dtype=torch.int64), **options)


def topk(n, dtype=BF16, **options):
    tk.topk(meta(n, 256, dtype=dtype), meta(100_000, 256, dtype=dtype), None, 10, **options)


def binary(n):
    bits = tk.binary.Bits(meta(100_000, 32, dtype=torch.int64), meta(100_000, dtype=torch.int32), 2048)
    tk.binary.topk(bits[:n], bits, 10, model="ratio")


RATIO, MINIMA = {"model": "ratio", "straight_through": True}, {"intersection": "min", "difference": "subtractmatch"}
CASES = {
    "large bfloat16": partial(step, LARGE, straight_through=True),
    "large float32": partial(step, LARGE, F32),
    "small bfloat16": partial(step, SMALL, straight_through=True),
    "small float32": partial(step, SMALL, F32, intersection="gmean", model="ratio"),
    "small float16": partial(step, SMALL, F16, **RATIO),
    "small float64": partial(step, SMALL, F64, intersection="gmean", difference="pooled_subtractmatch", **RATIO),
    "odd float16": partial(step, ODD, F16, **RATIO),
    "odd float32": partial(step, ODD, F32, intersection="gmean", model="ratio"),
    "minima bfloat16": partial(step, LARGE, **MINIMA),
    "mid-sized minima": partial(step, (128, 256, 512, 256), straight_through=True, **MINIMA),
    "softmin bfloat16": partial(step, LARGE, function=tk.measures, intersection="softmin"),
    "small softmin bfloat16": partial(step, SMALL, intersection="softmin", difference="subtractmatch"),
    "paired bfloat16": partial(step, (1, 64, 128, 1), batch=(16384,)),
    "huge bfloat16": partial(step, (1 << 16, 768, 1024, 1 << 17), intersection="pooled_softmin"),
    "ones bfloat16": partial(step, (1, 1, 1, 1), intersection="max", **RATIO),
    "one row float32": partial(step, (1, 768, 1024, 1), F32, intersection="max", **RATIO),
    "many lengths": lambda: [step((n, *SMALL[1:]), backward=False) for n in range(1, 200)],
    "loss bfloat16": partial(loss, BF16, label_smoothing=0.1),
    "top-k of one": partial(topk, 1),
    "top-k of many": partial(topk, 256),
    "top-k of many ratios": partial(topk, 256, model="ratio"),
    "top-k float32": partial(topk, 256, F32),
    "decoding float32": partial(step, (1, 768, 1024, 50257), F32, backward=False, model="ratio"),
    "binary one": partial(binary, 1),
    "binary many": partial(binary, 1024),
}


def inspect(kernel):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = triton.knobs.nvidia.cuobjdump.path, "-sass", file.name
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    code = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(.*?);", listing)]
    jumps = [(int(text.split()[-1], 16), at) for at, text in code if re.fullmatch(r"BRA .*0x[0-9a-f]+ ?", text)]
    loops = [[text for at, text in code if start <= at <= end] for start, end in jumps if start < end]
    hot_loop = max(loops, key=len, default=[])
    return {
        "kernel": kernel.name,
        "shared": kernel.metadata.shared,
        "spilled": sum(text.startswith("STL") for _, text in code),
        "opcodes": sorted({text.split()[0].split(".")[0] for _, text in code}),
        "hot_loop": [text.split()[0] for text in hot_loop],
        "approximate": sorted(set(re.findall(r"(?:div\.full|div\.approx|sqrt\.approx)", kernel.asm["ptx"]))),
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
        with on_card(CARDS[capability]):
            CASES[name]()
        for kernel, grid in dict(launches).items():
            seen[kernel] = seen.get(kernel) or inspect(kernel)
            print(json.dumps({"case": name, "grid": grid, **seen[kernel]}))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:] or CASES)
