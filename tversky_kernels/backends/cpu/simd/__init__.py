"""Register tiles, threads and launches for Numba. Nothing outside this folder touches Numba's internals."""
