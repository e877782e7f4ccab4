"""What a benchmark is made of, and timing its entrants in turn so that drift in the machine hits them alike."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from bench.memory import peak_bytes

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
THREADS = torch.get_num_threads()
LONGEST_WARMED = 10  # seconds
TINY_SECONDS, TURN_SECONDS, RACE_SECONDS, ROUNDS = 5e-4, 0.015, 1.0, (3, 15)


@dataclass
class Work:
    """What the job cannot do without, for the roofline."""

    dtype: torch.dtype
    products: float = 0  # multiply-adds in matrix products
    elements: float = 0  # terms of per-feature sums, forward and backward
    traffic: float = 0  # bytes of inputs and outputs


@dataclass
class Race:
    """`ours` is judged against the fastest of `rivals`, and again with the `tuned`. `others` are only shown."""

    ours: Callable[[], object]
    rivals: dict[str, Callable[[], object]]
    others: dict[str, Callable[[], object]] = field(default_factory=dict)
    work: Work | None = None
    memory: bool = False
    tuned: dict[str, Callable[[], object]] = field(default_factory=dict)


def synchronize() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def seconds(call: Callable[[], object], calls: int = 1) -> float:
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    synchronize()
    return (time.perf_counter() - start) / calls


class Entrant:
    def __init__(self, call: Callable[[], object], threads: int = THREADS) -> None:
        self.call, self.threads, self.times = call, threads, []
        call()
        self.estimate = seconds(call)
        self.calls = max(1, min(500, int(TURN_SECONDS / self.estimate)))

    def warm(self) -> None:
        """The entrant before it has emptied the caches, and a virtual machine may have given back its free pages."""
        if torch.get_num_threads() != self.threads:
            torch.set_num_threads(self.threads)
        if self.estimate < LONGEST_WARMED:
            seconds(self.call, 2 if self.estimate < 0.02 else 1)

    def turn(self) -> None:
        self.times.append(seconds(self.call, self.calls))


def run(race: Race, benchmark) -> dict:
    """Median seconds a call for each entrant, or None for one that ran out of memory."""
    calls, entrants = {"ours": race.ours, **race.rivals, **race.tuned, **race.others}, {}
    for name, call in calls.items():
        try:
            entrants[name] = Entrant(call)
        except (torch.OutOfMemoryError, MemoryError):
            if name == "ours":
                raise
    rivals = list(race.rivals)
    if DEVICE == "cpu" and "plain" in entrants and entrants["plain"].estimate < TINY_SECONDS:
        # Threads can cost a tiny product more than they save.
        rivals.append("plain, one thread")
        calls[rivals[-1]], entrants[rivals[-1]] = calls["plain"], Entrant(calls["plain"], threads=1)
    ours, *rest = entrants.values()

    def the_others_first() -> None:
        for entrant in rest:
            entrant.warm()
            entrant.turn()
        ours.warm()

    each_round = sum(entrant.estimate * entrant.calls for entrant in entrants.values())
    rounds = max(ROUNDS[0], min(ROUNDS[1], int(RACE_SECONDS / each_round)))
    benchmark.pedantic(ours.turn, setup=the_others_first, rounds=rounds)
    result = {
        "seconds": {name: statistics.median(entrants[name].times) if name in entrants else None for name in calls},
        "rivals": rivals,
        "tuned": list(race.tuned),
    }
    if race.memory:
        result["peak_bytes"] = {name: peak_bytes(entrant.call, DEVICE) for name, entrant in entrants.items()}
    return result
