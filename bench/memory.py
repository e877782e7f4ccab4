"""Peak memory of a call, above what was allocated before it."""

from collections.abc import Callable
from itertools import accumulate

import torch


def peak_bytes(call: Callable[[], object], device: str = "cpu") -> int:
    """By PyTorch's allocator, which serves everything in the library. Memory that other libraries take is not seen."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        call()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate((event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())), initial=0))
