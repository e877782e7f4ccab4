"""Benchmarks: the library against its best rivals, interleaved in one run."""
