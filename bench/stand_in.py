"""Triton's real compiler, driver and C launcher, on a stand-in for libcuda that claims to be an H100.

It runs no kernel, so outputs stay unwritten. It counts launches, and shows each to an `observer`. Install it once,
in a process of its own; it needs a C compiler.
"""

import ctypes
import os
import subprocess
import warnings
from pathlib import Path

import torch

# By their numbers in cuda.h: registers, warp size, processors, compute capability, and two limits on shared memory.
ATTRIBUTES = {12: 65536, 10: 32, 16: 132, 75: 9, 76: 0, 81: 228 << 10, 97: 227 << 10}
HANDLES = {"cuCtxGetCurrent": 1, "cuModuleLoadData": 1, "cuModuleGetFunction": 1}
NUMBERS = {"cuDeviceGet": 0, "cuCtxGetDevice": 0, "cuDriverGetVersion": 13000}
IDLE = (
    *("cuInit", "cuFuncSetAttribute", "cuFuncSetCacheConfig", "cuDevicePrimaryCtxRetain", "cuCtxSetCurrent"),
    *("cuCtxGetLimit", "cuCtxSetLimit", "cuModuleUnload", "cuOccupancyMaxActiveClusters", "cuGetErrorString"),
    *("cuTensorMapEncodeTiled", "cuTensorMapEncodeIm2col", "cuStreamIsCapturing"),
)
SOURCE = """
long launches;
void (*observer)(unsigned *grid, void **parameters);
int cuLaunchKernelEx(unsigned *config, void *function, void **parameters, void **extra) {
    launches++;
    if (observer) observer(config, parameters);
    return 0;
}
int cuPointerGetAttribute(long *out, int attribute, long pointer) { *out = pointer; return 0; }
int cuFuncGetAttribute(int *out, int attribute, void *function) { *out = attribute ? 0 : 1024; return 0; }
int cuDeviceGetAttribute(int *out, int attribute, int device) { *out = %s 1; return 0; }
""" % "".join(f"attribute == {number} ? {value} : " for number, value in ATTRIBUTES.items())  # noqa: UP031
SOURCE += "".join(f"int {name}(long *out) {{ *out = {value}; return 0; }}\n" for name, value in HANDLES.items())
SOURCE += "".join(f"int {name}(int *out) {{ *out = {value}; return 0; }}\n" for name, value in NUMBERS.items())
SOURCE += "".join(f"int {name}() {{ return 0; }}\n" for name in IDLE)


def install(folder: Path) -> ctypes.CDLL:
    """From here on, the Triton backend launches on CPU tensors."""
    path = folder / "libcuda.so.1"
    command = "cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-x", "c", "-", "-o", path
    subprocess.run(command, input=SOURCE, text=True, check=True)
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)

    warnings.filterwarnings("ignore", "CUDA initialization")  # a CUDA build of PyTorch finds this driver too

    import triton
    from triton.backends.nvidia.driver import CudaDriver

    from tversky_kernels.backends.triton import backend, launch

    torch.cuda.current_device, torch.cuda.get_device_capability = lambda: 0, lambda device=None: (9, 0)
    driver = CudaDriver()
    driver.get_current_stream = lambda device: 0
    triton.runtime.driver.set_active(driver)
    backend.hardware_of = lambda device: launch.hardware_of(torch.device("cuda", 0))
    return library
