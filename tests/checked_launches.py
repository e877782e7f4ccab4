"""Fail any interpreted launch that leaves its tensors, or whose accesses to global memory could race.

No kernel works in place, so an element that is written may be neither written again nor read in the same launch.
"""

import numpy as np
import torch
from triton.runtime import interpreter


def _tensors(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, tuple):
            yield from _tensors(value)


def _holds(tensor, addresses):
    """Padding between rows is not the tensor's."""
    offset = (addresses - tensor.data_ptr()) // tensor.itemsize
    inside = offset >= 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True), reverse=True):
        if size > 1 and stride:
            index, offset = np.divmod(offset, stride)
            inside &= index < size
    return inside & (offset == 0)


def _check(tensors, reads, writes):
    read, written = (np.concatenate([np.empty(0, np.int64), *accesses]) for accesses in (reads, writes))
    read, distinct = np.unique(read), np.unique(written)
    strays = np.concatenate([read, distinct])
    assert len(distinct) == len(written), "an element is written twice"
    assert len(np.unique(strays)) == len(strays), "an element is both read and written"
    for tensor in tensors:
        strays = strays[~_holds(tensor, strays)]
    assert not len(strays), "an access is out of bounds"


def install():
    builder, run = interpreter.InterpreterBuilder, interpreter.InterpretedFunction.run
    load, store, reads, writes = builder.create_masked_load, builder.create_masked_store, [], []

    def active(pointers, mask):
        return pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)].astype(np.int64)

    def logged_load(self, pointers, mask, *args, **kwargs):
        reads.append(active(pointers, mask))
        return load(self, pointers, mask, *args, **kwargs)

    def logged_store(self, pointers, value, mask, *args, **kwargs):
        writes.append(active(pointers, mask))
        return store(self, pointers, value, mask, *args, **kwargs)

    def checked_run(self, *args, **kwargs):
        reads.clear()
        writes.clear()
        run(self, *args, **kwargs)
        _check(list(_tensors(args)), reads, writes)

    builder.create_masked_load, builder.create_masked_store = logged_load, logged_store
    interpreter.InterpretedFunction.run = checked_run
