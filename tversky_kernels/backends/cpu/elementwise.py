"""One fused pass each for the elementwise steps of the pipeline. See `Backend` for what they compute."""

from typing import Any

from tversky_kernels.backends.cpu.memory import Matrix, carve, copy_transposed, elements, lanes, load, store, zeros
from tversky_kernels.backends.cpu.settings import Settings, digit, f
from tversky_kernels.backends.cpu.team import Team, groups, inlined, routine, share
from tversky_kernels.backends.cpu.tiles import first, lane_sums

# Elements that one unit of work covers. Sums leave the registers this often, which bounds their rounding error.
SPAN = 1024
NO_PLANE = 15


@inlined
def _add_lanes(totals: tuple[float, float, float], terms: Any) -> tuple[float, float, float]:
    theta, alpha, beta = totals
    return theta + first(lane_sums(terms[0])), alpha + first(lane_sums(terms[1])), beta + first(lane_sums(terms[2]))


@inlined
def _report(team: Team, dscalars: Matrix, totals: tuple[float, float, float], scale: float) -> None:
    """Each thread has its own row, so that the order of additions is fixed."""
    if dscalars.address:
        for index in range(3):
            elements(dscalars)[3 * team.member + index] += scale * totals[index]


@inlined
def _six_sums(sums: Matrix, index: int, s: Settings) -> Any:
    def one(place: int) -> Any:
        plane = digit(s.slots, place)
        return load(sums, 0 if plane == NO_PLANE else plane, index)

    return one(0), one(1), one(2), one(3), one(4), one(5)


@routine
def operands(team: Team, out: Matrix, p: Matrix, slot: int, slots: int, kind: int, s: Settings) -> None:
    out = carve(out, 0, p.rows * slots, p.columns)
    for i in share(team, p.rows):
        for k in range(0, p.columns, lanes(p)):
            store(out, i * slots + slot, k, f.operand(load(p, i, k), kind, s.theta, s.alpha, s.beta))


@routine
def chain(
    team: Team, out: Matrix, dscalars: Matrix, pulled: Matrix, p: Matrix, kind: int, dp: Matrix, s: Settings
) -> None:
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
                grad, projection = load(pulled, i, k) * s.scale, load(p, i, k)
                if s.straight_through:
                    step = f.step_slope(projection, sharpness)
                if dscalars.address:
                    terms = f.operand_scalars_backward(grad, projection, kind)
                    theta, alpha, beta = theta + terms[0], alpha + terms[1], beta + terms[2]
                value = f.operand_backward(grad, projection, step, kind, s.theta, s.alpha, s.beta)
                store(out, i, k, value + load(dp, i, k) if dp.address else value)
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
                value = f.score(measured, s.model, s.theta, s.alpha, s.beta, s.smoothing)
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
                of_measures, terms = f.score_backward(
                    load(grad, 0, j), measured, s.model, s.theta, s.alpha, s.beta, s.smoothing
                )
                theta, alpha, beta = theta + terms[0], alpha + terms[1], beta + terms[2]
            of_sums = f.measure_backward(of_measures, six, s.intersection, s.difference)
            for place in range(6):
                if digit(s.slots, place) != NO_PLANE:
                    store(out, digit(s.slots, place), j, of_sums[place])
        totals = _add_lanes(totals, (theta, alpha, beta))
    _report(team, dscalars, totals, s.scale)


@routine
def transpose(team: Team, out: Matrix, source: Matrix) -> None:
    """Both sides are at least a vector long. Squares at the edges overlap their neighbours."""
    side, depth = lanes(source), 8 * lanes(source)
    bands = groups(source.columns, side)
    for unit in share(team, groups(source.rows, depth) * bands):
        start, column = unit // bands * depth, min(unit % bands * side, source.columns - side)
        for row in range(start, min(start + depth, source.rows), side):
            copy_transposed(out, source, min(row, source.rows - side), column)
