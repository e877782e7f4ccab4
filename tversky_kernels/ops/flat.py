"""Named tuples in and out of an op, whose schema knows only a flat list."""

from collections.abc import Iterable, Iterator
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
        flat += flatten(value) if hasattr(value, "_fields") else [value.key if isinstance(value, Plan) else value]
    return flat


def unflatten(kind: Any, flat: Iterator[Any]) -> Any:
    if hasattr(kind, "_fields"):
        value = kind._make([unflatten(field, flat) for field in kind.__annotations__.values()])
        if kind is Problem:
            value.check()
        return value
    return plan_of(next(flat)) if kind is Plan else next(flat)
