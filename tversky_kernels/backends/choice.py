"""Which backend the user has asked for: in a block, in the whole process, or when a graph was recorded."""

import math
import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, get_args

from tversky_kernels.core.options import check_choice
from tversky_kernels.core.torch_private import next_node_number, running_node_number

Name = Literal["triton", "cpu", "torch"]
# In place of a name: whatever is asked for when the op runs; the best that starts; and differentiable PyTorch ops.
AUTO, FASTEST, PLAIN = "auto", "fastest", "plain"

DEFAULT = os.environ.get("TVERSKY_BACKEND") or FASTEST
if DEFAULT != FASTEST:
    check_choice("TVERSKY_BACKEND", DEFAULT, get_args(Name))


@dataclass
class _Block:
    """A `use_backend` block, and the numbers of the autograd nodes that were made in it."""

    name: str
    first: int
    end: float = math.inf


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name: str = DEFAULT
        self.node: int | None = None  # the one whose backward was running when the choice was made


choice = _Choice()
_blocks: deque[_Block] = deque(maxlen=1024)


@contextmanager
def use_backend(name: Name) -> Iterator[None]:
    """Run this thread's calls in the block on one backend, which raises if it cannot serve them.

    "triton" is the GPU kernels, "cpu" the tuned CPU path, and "torch" plain PyTorch on any device.
    A backward pass, and what a checkpoint computes again for it, use the backend of the forward pass.
    """
    check_choice("backend", name, get_args(Name))
    previous, block = (choice.name, choice.node), _Block(name, next_node_number())
    choice.name, choice.node = name, running_node_number()
    _blocks.append(block)
    try:
        yield
    finally:
        (choice.name, choice.node), block.end = previous, next_node_number()
        if block.end == block.first and _blocks[-1] is block:
            _blocks.pop()


def asked_for(name: str) -> str:
    """A backend's name, FASTEST or PLAIN."""
    if name != AUTO:
        return name
    if not _blocks or (node := running_node_number()) is None or node == choice.node:
        return choice.name
    # A forward call inside a backward pass repeats an earlier one, perhaps on one of autograd's own threads.
    return next((block.name for block in reversed(list(_blocks)) if block.first <= node < block.end), DEFAULT)
