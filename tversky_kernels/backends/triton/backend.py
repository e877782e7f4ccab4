"""Triton kernels for all that fuses, with the single passes in front. Products that fuse nothing stay cuBLAS's."""

from collections.abc import Iterable

import torch
from torch import Tensor

from tversky_kernels.backends.binary import Engine
from tversky_kernels.backends.fallback import TorchBackend
from tversky_kernels.backends.pipeline import Backend
from tversky_kernels.backends.primitives import Pulled, Side, WithScalars
from tversky_kernels.backends.ranking import Ranking
from tversky_kernels.backends.triton import feature_sums, finish, operands, single_pass, single_pass_backward, totals
from tversky_kernels.backends.triton.binary import TritonEngine
from tversky_kernels.backends.triton.launch import Hardware, hardware_of
from tversky_kernels.backends.triton.ranking import TileRanking, new_peaks
from tversky_kernels.backends.triton.softmax import softmax
from tversky_kernels.core.plan import FOLDED_SCORE, Kinds, Statistic
from tversky_kernels.core.softmax import Labels, RowSums, RowWeights
from tversky_kernels.core.values import Gradients, Needs, Problem, Saved, Scored, empty_beside, new_scores

MOST_ROWS = 1 << 14  # that one program adds up


class TritonBackend(TorchBackend):
    block_scores = 1 << 25

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware

    def forward(self, problem: Problem, dtype: torch.dtype, keep: bool) -> Scored:
        if tile := single_pass.tile_for(problem, self.hardware):
            return single_pass.forward(new_scores(problem, dtype, keep, empty_beside(problem.a)), problem, tile)
        return super().forward(problem, dtype, keep)

    def backward(self, grad: Tensor, problem: Problem, saved: Saved, needs: Needs) -> Gradients:
        if division := single_pass_backward.division_for(problem, needs, self.hardware):
            return single_pass_backward.backward(grad, problem, saved, needs, division, empty_beside(grad))
        return super().backward(grad, problem, saved, needs)

    def binary(self) -> Engine:
        return TritonEngine(self)

    def ranking(self, k: int) -> TileRanking:
        return TileRanking(k)

    def offer(self, ranking: Ranking, problem: Problem, start: int) -> None:
        tile = single_pass.tile_for(problem, self.hardware, ranked=True)
        if tile is None or problem.a.dtype == torch.float64 or not isinstance(ranking, TileRanking):
            return super().offer(ranking, problem, start)
        scored = new_scores(problem, problem.a.dtype, False, empty_beside(problem.a))
        peaks = new_peaks(scored.out, tile.columns)
        ranking.offer_tiles(single_pass.forward(scored, problem, tile, peaks).out, peaks, tile.columns, start)

    def operand_dtype(self, problem: Problem) -> torch.dtype:
        return problem.a.dtype

    def sides(self, problem: Problem, of_a: Iterable[Statistic], of_b: Iterable[Statistic]) -> tuple[Side, Side]:
        def allocate(p: Tensor, statistics: Iterable[Statistic]) -> dict[Kinds, Tensor]:
            wanted = dict.fromkeys(statistic.own for statistic in statistics if not statistic.per_feature)
            return {
                kinds: self.buffer((*p.shape[:-1], len(kinds) * p.shape[-1]), p.dtype, p.device) for kinds in wanted
            }

        a, b = allocate(problem.a, of_a), allocate(problem.b, of_b)
        operands.write(a, b, problem)
        return Side(problem.a, a), Side(problem.b, b)

    def chain(self, pulled: Iterable[Pulled], p: Tensor, problem: Problem, dtype: torch.dtype) -> WithScalars:
        out, groups = self.buffer(p.shape, dtype, p.device), [(kinds, grad) for kinds, grad in pulled]
        has_scalars = any(kinds == FOLDED_SCORE.own for kinds, _ in groups)
        return WithScalars(out, operands.chain(out, groups, p, problem, has_scalars))

    def add_up(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        if len(rows) > MOST_ROWS:
            return super().add_up(rows, dtype)
        totals.add_up([(out := rows.new_empty(rows.shape[1:], dtype=dtype), rows)])
        return out

    def softmax(
        self, out: RowSums, logits: Tensor, labels: Labels, weights: RowWeights | None, problem: Problem
    ) -> Tensor:
        dtype = problem.a.dtype if problem.plan.folded else logits.dtype
        grad = None if weights is None else self.buffer(logits.shape, dtype, logits.device)
        softmax(out, grad, logits, labels, weights)
        return logits if grad is None else grad

    def feature_sums(self, out: Tensor, pa: Tensor, pb: Tensor, kind: int) -> None:
        feature_sums.feature_sums(out, pa, pb, kind)

    def feature_sums_backward(self, grad: Tensor, own: Tensor, other: Tensor, kind: int) -> Tensor:
        return feature_sums.feature_sums_backward(grad, own, other, kind, self.hardware)

    def finish(self, sums: Tensor, problem: Problem, dtype: torch.dtype) -> Tensor:
        out = sums.new_empty((*problem.plan.output_axes, *problem.pairs), dtype=dtype)
        finish.finish(out, sums, problem)
        return out

    def finish_backward(self, grad: Tensor, sums: Tensor, problem: Problem) -> WithScalars:
        out = self.buffer(sums.shape, self.gradient_dtype(problem), sums.device)
        return WithScalars(out, finish.finish_backward(out, grad, sums, problem))


def load(device: torch.device) -> Backend:
    return TritonBackend(hardware_of(device))
