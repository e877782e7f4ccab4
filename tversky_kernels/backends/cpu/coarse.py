"""An exact first pass over prepared targets in 8 bits, for a search that would otherwise wait for memory.

A target's strengths b become b̂ = step·level, where level 0 means absent and nothing else. The default score is linear
in b otherwise, so it moves by at most ‖θa − β[a = 0]‖·‖b̂ − b‖. Only targets that could reach the best k are kept.
"""

import numpy as np
import torch
from torch import Tensor

from tversky_kernels.backends.cpu.buffers import empty
from tversky_kernels.backends.cpu.dots import TILE_COLUMNS, make_dots
from tversky_kernels.backends.cpu.ranking import HeapRanking
from tversky_kernels.backends.cpu.settings import BY_OWN_KINDS, FOLDED, make_settings
from tversky_kernels.backends.cpu.simd.kernel import Kernel
from tversky_kernels.backends.cpu.simd.memory import Matrix, elements, lanes, load, store, zeros
from tversky_kernels.backends.cpu.simd.openmp import threads_for
from tversky_kernels.backends.cpu.simd.team import Team, routine, share
from tversky_kernels.backends.cpu.simd.tiles import first, lane_sums, minimum, relu, sqrt, where
from tversky_kernels.core import plain
from tversky_kernels.core.fixed import searches_of
from tversky_kernels.core.plan import FOLDED_SCORE
from tversky_kernels.core.room import MOST_IN_MEMORY
from tversky_kernels.core.values import Problem

MOST_QUERIES = 2  # more are bound by arithmetic
FEWEST_FEATURES = 64
LEVELS = 255
SAMPLE = 1024  # targets that set the step. A stronger one is clipped, which only widens its own bound.
MOST_KEPT = 1 / 8  # gathering more would cost as much as reading them all
TINY = 1e-24
ROUNDING = 2.0**-22  # twice float32's epsilon: each of two sums rounds by this much for each term, at most

_scores = Kernel(make_dots(FOLDED, 1, TILE_COLUMNS))


@Kernel
@routine
def _round(team: Team, errors: Matrix, levels: Matrix, p: Matrix, step: float) -> None:
    """`errors` gets ‖b̂ − b‖, and room for the rounding of sums over b."""
    zero = zeros(p, 1, 1)
    for j in share(team, p.rows):
        moved = size = zero
        for k in range(0, p.columns, lanes(p)):
            b = relu(load(p, j, k))
            store(levels, j, k, where(b > 0.0, minimum(relu(b * (1 / step) - 0.5) + 1.0, zero + LEVELS), zero))
            gap = load(levels, j, k) * step - b
            moved, size = moved + gap * gap, size + b * b
        error, norm = first(sqrt(lane_sums(moved))), first(sqrt(lane_sums(size)))
        elements(errors)[j] = error + ROUNDING * (p.columns + 8) * (norm + error)


class Coarse:
    def __init__(self, p: Tensor) -> None:
        peaks = p[:: max(1, len(p) // SAMPLE)].amax(1).nan_to_num(0, 0, 0)
        self.step = peaks.quantile(0.99).item() / LEVELS
        # Outside this range, the squares of the errors would not fit in float32.
        self.helps = 1e-12 < self.step < 1e12
        if self.helps:
            self.levels, self.errors = empty(p.shape, torch.uint8), empty(p.shape[:1], p.dtype)
            _round(threads_for(p.numel()), self.errors, self.levels, p, self.step)

    def candidates(self, problem: Problem, k: int) -> Tensor | None:
        a, s, (m, features) = problem.a, make_settings(problem), self.levels.shape
        shared, alone = plain.operands(a, FOLDED_SCORE.own, problem).double().chunk(2, 1)
        reach = shared.norm(dim=1, keepdim=True).float()
        slack = 2 * ROUNDING * (features + 8) * alone.abs().sum(1, keepdim=True).float()
        # The bound is relative, so it does not cover underflow.
        sizes = [abs(scalar) * self.step for scalar in (s.theta, s.beta) if scalar]
        if not min((reach * self.step + slack).min().item() * min(1, abs(s.scale)), *sizes, 1) > TINY:
            return None
        sign, scores = -1 if s.scale < 0 else 1, empty((len(a), m), a.dtype)
        of_levels = s._replace(theta=sign * self.step * s.theta, alpha=sign * s.alpha, beta=sign * self.step * s.beta)
        _scores(threads_for(m * features), 1, scores, a, self.levels, BY_OWN_KINDS[FOLDED_SCORE.own], of_levels)
        ranking = HeapRanking(k)
        ranking.offer(scores, 0)
        best = ranking.result()
        cut = (best.values - reach * self.errors[best.indices] - slack).amin(1, keepdim=True)
        if not (cut.abs() < 1 / TINY).all():  # a score may have overflowed
            return None
        # This way round, a NaN keeps its target.
        kept = np.flatnonzero(~(scores.addcmul_(reach, self.errors).numpy() < cut.numpy()).all(0))
        return torch.from_numpy(kept) if len(kept) <= MOST_KEPT * m else None


def shortlist(problem: Problem, k: int) -> Tensor | None:
    """The copy takes a quarter of the targets' memory, so it is made when they are searched a second time."""
    a, b, plan = problem.a, problem.b, problem.plan
    searched = searches_of(b)
    if searched is None or searched.times < 2 or not plan.folded or not abs(plan.options.scale) < 1e12:
        return None
    if b.dtype != torch.float32 or not b.is_contiguous() or b.nbytes > MOST_IN_MEMORY:
        return None
    if len(a) > MOST_QUERIES or b.shape[1] < FEWEST_FEATURES or k > MOST_KEPT * len(b) / 16:
        return None
    searched.derived = coarse = searched.derived or Coarse(b)
    return coarse.candidates(problem, k) if coarse.helps else None
