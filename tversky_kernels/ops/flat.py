"""Named tuples in and out of an op, whose schema knows only a flat list."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

from tversky_kernels.core.plan import Plan, plan_of
from tversky_kernels.core.values import Problem


def fields(kinds: dict[str, Any]) -> dict[str, Any]:
    """Names and types, with each named tuple replaced by its own."""
    flat: dict[str, Any] = {}
    for name, kind in kinds.items():
        flat |= fields(kind.__annotations__) if hasattr(kind, "_fields") else {name: str if kind is Plan else kind}
    return flat


def flatten(values: Iterable[Any]) -> list[Any]:
    flat: list[Any] = []
    for value in values:
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            flat += flatten(value)
        else:
            flat.append(value.key if type(value) is Plan else value)
    return flat


def unflatten(kind: Any, flat: Iterator[Any]) -> Any:
    return reader_of(kind)(flat)


@cache
def reader_of(kind: Any) -> Callable[[Iterator[Any]], Any]:
    """A function that takes one value of that type from a flat list."""
    if not hasattr(kind, "_fields"):
        return (lambda flat: plan_of(next(flat))) if kind is Plan else next
    readers = [reader_of(field) for field in kind.__annotations__.values()]

    def read(flat: Iterator[Any]) -> Any:
        value = kind._make([reader(flat) for reader in readers])
        if kind is Problem:
            value.check()
        return value

    return read
