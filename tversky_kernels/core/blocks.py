"""Cutting the pairs into blocks, for the ops that never hold every score."""

from itertools import pairwise

NARROWEST = 256  # columns, below which products are slow


def slices(count: int, most: int) -> list[slice]:
    """Slices of nearly equal length, so that every block takes the same kernels and equal rows score equally."""
    if count <= most:
        return [slice(0, count)]
    pieces = -(-count // max(1, most))
    return [slice(*ends) for ends in pairwise(count * piece // pieces for piece in range(pieces + 1))]


def blocks(n: int, m: int, k: int, scores: int) -> tuple[list[slice], list[slice]]:
    """Row and column slices whose blocks hold about `scores` scores at most, and four times as many projections."""
    rows = slices(n, max(int(scores**0.5), scores // max(m, k // 4)))
    return rows, slices(m, max(NARROWEST, scores // max(-(-n // len(rows)), k // 4)))


def rows_of_logits(n: int, m: int, k: int, statistics: int, scores: int) -> list[slice]:
    """Whole rows. Each block reads all the classes' operands, so it may be nearly as large as their projections."""
    return slices(n, max(scores // max(m, k), 3 * k // 4, NARROWEST // 8) // statistics)
