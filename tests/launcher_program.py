"""Kept launches must hand the driver what Triton's own dispatch does. test_launcher.py runs this in a new process."""

import ctypes
import re

import torch
import triton
from triton.compiler import CompiledKernel

import tversky_kernels as tk
from bench import stand_in
from tests.judge import problem
from tversky_kernels.backends.triton import launch


def main(folder):
    library, seen, dispatched, running = stand_in.install(folder), [], [], []
    metadata_of, dispatch = CompiledKernel.launch_metadata, triton.JITFunction.run
    CompiledKernel.launch_metadata = lambda self, *args: running.append(self) or metadata_of(self, *args)
    triton.JITFunction.run = lambda *args, **options: dispatched.append(1) or dispatch(*args, **options)

    @ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_uint), ctypes.POINTER(ctypes.c_void_p))
    def observe(grid, parameters):
        kinds = re.findall(r"\.param \.[a-z](\d+)( \.ptr)?", running[-1].asm["ptx"].split(".entry")[1].split(")")[0])
        values = [
            int.from_bytes(ctypes.string_at(parameters[i], int(bits) // 8), "little")
            for i, (bits, _) in enumerate(kinds)
        ]
        # New outputs have new addresses, so a pointer counts by which input it is, if any.
        named = [inputs_at.get(value) if pointer else value for value, (_, pointer) in zip(values, kinds, strict=True)]
        seen.append((running[-1].hash, grid[0], named))

    ctypes.c_void_p.in_dll(library, "observer").value = ctypes.cast(observe, ctypes.c_void_p).value

    def launches_of(call):
        seen.clear()
        dispatched.clear()
        with tk.use_backend("triton"):
            call()
        return list(seen), len(dispatched)

    def step(inputs, **options):
        return lambda: torch.autograd.grad(tk.similarity(*inputs, **options).sum(), inputs)

    small, bits = problem(256, 36, 20, 10, torch.bfloat16), tk.binary.pack(torch.rand(300, 64) < 0.5)
    large, shifted = problem(256, 64, 1024, 160, torch.bfloat16), torch.ones(256 * 36 + 1, dtype=torch.bfloat16)[1:]
    inputs_at = {x.requires_grad_().data_ptr(): index for index, x in enumerate([*small, *large, shifted])}
    calls = [
        step(small),
        step(small, scale=0.3),
        step([shifted.view(256, 36), *small[1:]]),
        step(large),
        lambda: tk.topk(*large[:3], 2),
        lambda: tk.binary.topk(bits[:2], bits, 2, model="ratio"),
    ]
    for call in calls:
        launches_of(call)
    kept = [launches_of(call) for call in calls]
    for call, (launches, dispatches) in zip(calls, kept, strict=True):
        launch._kept.clear()
        afresh, now = launches_of(call)
        assert launches == afresh and dispatches == 0 < now
    assert len(kept[0][0]) == 3 and kept[0] != kept[1] and kept[0][0][0][0] != kept[2][0][0][0]
    assert {0, 1, 2, 3, 4, 5} <= set(kept[0][0][0][2])
    print("alike")
