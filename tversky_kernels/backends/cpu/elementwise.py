"""One fused pass each for the elementwise steps of the pipeline. See `Backend` for what they compute."""

from typing import Any

from tversky_kernels.backends.cpu.settings import NONE, PLANES, Settings, f
from tversky_kernels.backends.cpu.simd.memory import Matrix, carve, elements, lanes, load, store, zeros
from tversky_kernels.backends.cpu.simd.team import Team, groups, inlined, routine, share
from tversky_kernels.backends.cpu.simd.tiles import first, lane_sums
from tversky_kernels.core.plan import NO_PLANE

# Elements that one unit of work covers. Sums leave the registers this often, which bounds their rounding error.
SPAN = 1024


@inlined
def _add_lanes(totals: tuple[float, float, float], terms: Any) -> tuple[float, float, float]:
    theta, alpha, beta = totals
    return theta + first(lane_sums(terms[0])), alpha + first(lane_sums(terms[1])), beta + first(lane_sums(terms[2]))


@inlined
def _report(team: Team, dscalars: Matrix, totals: tuple[float, float, float], scale: float) -> None:
    """Each thread has its own row, so that the order of additions is fixed."""
    if dscalars.address:
        for index in range(3):
            elements(dscalars)[dscalars.columns * team.member + index] += scale * totals[index]


@inlined
def _six_sums(sums: Matrix, index: int, s: Settings) -> Any:
    def one(place: int) -> Any:
        plane = PLANES[s.layout, place]
        return load(sums, 0 if plane == NO_PLANE else plane, index)

    return one(0), one(1), one(2), one(3), one(4), one(5)


@routine
def operands(team: Team, out: Matrix, p: Matrix, kind: int, second: int, s: Settings) -> None:
    """`second` is the kind that lies beside the first, or NONE."""
    terms = 1 if second == NONE else 2
    out = carve(out, 0, p.rows * terms, p.columns)
    for i in share(team, p.rows):
        for term in range(terms):
            for k in range(0, p.columns, lanes(p)):
                store(out, i * terms + term, k, f.operand(load(p, i, k), second if term else kind, s))


@routine
def pull_one_row(team: Team, out: Matrix, grad: Matrix, other: Matrix, kind: int, s: Settings) -> None:
    """`panels.pull` where each entry of the batch has one other row, which leaves nothing to add up."""
    for i in share(team, out.rows):
        g, row = elements(grad)[i], i // (out.rows // other.rows)
        for k in range(0, out.columns, lanes(out)):
            store(out, i, k, g * f.operand(load(other, row, k), kind, s))


@routine
def chain(
    team: Team,
    out: Matrix,
    dscalars: Matrix,
    pulled: Matrix,
    apart: Matrix,
    p: Matrix,
    kind: int,
    second: int,
    dp: Matrix,
    s: Settings,
) -> None:
    """The gradient of the `second` kind of operand is `apart`, or else beside that of the first."""
    terms, beside = 1 if second == NONE else 2, 1 if second == NONE or apart.address else 2
    pulled = carve(pulled, 0, p.rows * beside, p.columns)
    zero, totals, rows = zeros(p, 1, 1), (0.0, 0.0, 0.0), groups(SPAN, p.columns)
    for unit in share(team, groups(p.rows, rows)):
        theta = alpha = beta = step = sharpness = zero
        for i in range(unit * rows, min(unit * rows + rows, p.rows)):
            if s.straight_through:
                squares = zero
                for k in range(0, p.columns, lanes(p)):
                    projection = load(p, i, k)
                    squares += projection * projection
                sharpness = f.step_sharpness(zero + first(lane_sums(squares)) / p.columns)
            for k in range(0, p.columns, lanes(p)):
                projection, value = load(p, i, k), load(dp, i, k) if dp.address else zero
                if s.straight_through:
                    step = f.step_slope(projection, sharpness)
                for term in range(terms):
                    grad = load(apart, i, k) if term == beside else load(pulled, i * beside + term, k)
                    grad, own = grad * s.scale, second if term else kind
                    value += f.operand_backward(grad, projection, step, own, s)
                    if dscalars.address:
                        by_theta, by_alpha, by_beta = f.operand_scalars_backward(grad, projection, own)
                        theta, alpha, beta = theta + by_theta, alpha + by_alpha, beta + by_beta
                store(out, i, k, value)
        totals = _add_lanes(totals, (theta, alpha, beta))
    _report(team, dscalars, totals, 1.0)


@routine
def finish(team: Team, out: Matrix, sums: Matrix, bias: Matrix, s: Settings) -> None:
    pairs = sums.rows // s.planes * sums.columns
    sums, planes = carve(sums, 0, s.planes, pairs), carve(out, 0, 3, pairs)
    # Only a bias makes the ends of rows matter.
    columns = bias.columns if bias.address else pairs
    scores, spans = carve(out, 0, pairs // columns, columns), groups(columns, SPAN)
    for unit in share(team, scores.rows * spans):
        i, start = unit // spans, unit % spans * SPAN
        for j in range(start, min(start + SPAN, columns), lanes(sums)):
            if s.model == f.FOLDED:
                value = load(sums, 0, i * columns + j)
            else:
                measured = f.measure(_six_sums(sums, i * columns + j, s), s.intersection, s.difference)
                if s.model == f.MEASURES:
                    for plane in range(3):
                        store(planes, plane, j, measured[plane])
                    continue
                value = f.score(measured, s.model, s)
            store(scores, i, j, value * s.scale + load(bias, 0, j) if bias.address else value * s.scale)


@routine
def finish_backward(team: Team, out: Matrix, dscalars: Matrix, grad: Matrix, sums: Matrix, s: Settings) -> None:
    pairs = sums.rows // s.planes * sums.columns
    sums, out, grad = carve(sums, 0, s.planes, pairs), carve(out, 0, s.planes, pairs), carve(grad, 0, 3, pairs)
    totals = 0.0, 0.0, 0.0
    for unit in share(team, groups(pairs, SPAN)):
        theta = alpha = beta = zeros(sums, 1, 1)
        for j in range(unit * SPAN, min(unit * SPAN + SPAN, pairs), lanes(sums)):
            six = _six_sums(sums, j, s)
            if s.model == f.MEASURES:
                of_measures = load(grad, 0, j), load(grad, 1, j), load(grad, 2, j)
            else:
                measured = f.measure(six, s.intersection, s.difference)
                of_measures, terms = f.score_backward(load(grad, 0, j), measured, s.model, s)
                theta, alpha, beta = theta + terms[0], alpha + terms[1], beta + terms[2]
            of_sums = f.measure_backward(of_measures, six, s.intersection, s.difference)
            for place in range(6):
                if PLANES[s.layout, place] != NO_PLANE:
                    store(out, PLANES[s.layout, place], j, of_sums[place])
        totals = _add_lanes(totals, (theta, alpha, beta))
    _report(team, dscalars, totals, s.scale)
