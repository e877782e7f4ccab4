"""Every elementwise formula of the model and its derivative, once, for all backends.

The functions run on tensors as they stand. `translate` compiles the same source for Numba and for Triton, so
they use only arithmetic, the primitives named below, and `if` on integer codes, with one `return` at the end.

Names: p is a projection x·f. For a pair of objects with strengths a and b,
    core      the intersection's own sum: Σ a·b, Σ √(a·b) or the softmin sum
    least     Σ min(a, b)
    a_shared  Σ a over the features that b has too (U), and b_shared its mirror image (V)
    a_alone   Σ a over the features that b lacks, and b_alone its mirror image
"""

import operator
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, TypeAlias

import torch

Values: TypeAlias = Any  # a PyTorch tensor, a Numba tile, a Triton block, or a number
Code: TypeAlias = int

_PRIMITIVES: Any = operator.truediv, torch.exp, torch.log, torch.minimum, torch.relu, torch.sqrt, torch.where
# `minimum` only meets values that are not negative, and `log` only values from 1 to 2.
# `divide` is correctly rounded. `/` may be 2 units off, as `exp` is, so it only follows that.
divide, exp, log, minimum, relu, sqrt, where = _PRIMITIVES

# Operands: what a sum over features takes from one object.
RAW, STRENGTH, ROOT, PRESENT, ABSENT, FOLDED_SHARED, FOLDED_ALONE, LEAST, SOFT_LEAST = range(9)
# Intersections, differences and models. CORE is an intersection that needs no more than its own sum.
CORE, MIN, MAX, MEAN, POOLED_MIN, POOLED_MAX, POOLED_GMEAN, POOLED_SOFTMIN = range(8)
IGNOREMATCH, SUBTRACTMATCH, POOLED_SUBTRACTMATCH, EXCESS = range(4)
CONTRAST, RATIO, UNSIGNED_RATIO, MEASURES, FOLDED = range(5)
SUMS = "core", "least", "a_shared", "b_shared", "a_alone", "b_alone"


class Numbers(NamedTuple):
    """The three scalars, and the options that are numbers. Any value with these fields will do."""

    theta: Values
    alpha: Values
    beta: Values
    smoothing: Values = 0.0
    scale: Values = 1.0


def unknown(like: Values, code: Code) -> Values:
    raise ValueError(f"no formula has the code {code}")


def below(a: Values, b: Values) -> Values:
    """1 where a < b, ½ at a tie, and 0 elsewhere."""
    return where(a < b, 1.0, where(a == b, 0.5, 0.0))


def sigmoid(x: Values) -> Values:
    return 1.0 / (1.0 + exp(-x))


# `plain.py` gives these four the derivatives that their use calls for.
def maximum(a: Values, b: Values) -> Values:
    return where(a > b, a, b)


def lesser(a: Values, b: Values) -> Values:
    return minimum(a, b)


def distance(a: Values, b: Values) -> Values:
    return abs(a - b)


def hide_rounding(x: Values) -> Values:
    """x is not negative, except by rounding."""
    return relu(x)


def operand(p: Values, kind: Code, n: Values) -> Values:
    if kind == RAW:
        value = p
    elif kind == STRENGTH or kind == LEAST or kind == SOFT_LEAST:
        value = relu(p)
    elif kind == ROOT:
        value = sqrt(relu(p))
    elif kind == PRESENT:
        value = where(p > 0.0, 1.0, 0.0)
    elif kind == ABSENT:
        value = where(p > 0.0, 0.0, 1.0)
    elif kind == FOLDED_SHARED:
        value = where(p <= 0.0, -n.beta, n.theta * p)
    elif kind == FOLDED_ALONE:
        value = -n.alpha * relu(p)
    else:
        value = unknown(p, kind)
    return value


def root_backward(grad: Values, x: Values) -> Values:
    return where(x > 0.0, divide(0.5 * grad, sqrt(x)), 0.0)


def operand_backward(grad: Values, p: Values, step: Values, kind: Code, n: Values) -> Values:
    """The gradient of p. `step` is the slope given to membership: 0, or `step_slope`."""
    if kind == STRENGTH or kind == LEAST or kind == SOFT_LEAST:
        value = where(p > 0.0, grad, 0.0)
    elif kind == ROOT:
        value = root_backward(grad, p)
    elif kind == PRESENT:
        value = grad * step
    elif kind == ABSENT:
        value = -grad * step
    elif kind == FOLDED_SHARED:
        value = where(p > 0.0, n.theta * grad, 0.0) + n.beta * grad * step
    elif kind == FOLDED_ALONE:
        value = where(p > 0.0, -n.alpha * grad, 0.0)
    else:
        value = unknown(p, kind)
    return value


def operand_scalars_backward(grad: Values, p: Values, kind: Code) -> Values:
    """The terms of the gradients of θ, α and β in a folded operand."""
    if kind == FOLDED_SHARED:
        terms = grad * relu(p), 0.0 * p, where(p > 0.0, 0.0, -grad)
    elif kind == FOLDED_ALONE:
        terms = 0.0 * p, -grad * relu(p), 0.0 * p
    else:
        terms = unknown(p, kind), p, p
    return terms


def step_sharpness(mean_square: Values) -> Values:
    """One over the straight-through temperature, which is half the root mean square of an object's projections."""
    return where(mean_square > 0.0, divide(2.0, sqrt(mean_square)), 0.0)


def step_slope(p: Values, sharpness: Values) -> Values:
    soft = sigmoid(p * sharpness)
    return soft * (1.0 - soft) * sharpness


def feature_term(a: Values, b: Values, kind: Code) -> Values:
    """One feature's term of the two sums that are not matrix products."""
    if kind == LEAST:
        value = minimum(a, b)
    elif kind == SOFT_LEAST:
        least, gap = lesser(a, b), distance(a, b)
        value = where(least > 0.0, least + gap / (1.0 + exp(gap)), 0.0)
    else:
        value = unknown(a + b, kind)
    return value


def feature_term_backward(grad: Values, a: Values, b: Values, kind: Code) -> Values:
    """The gradient of `feature_term` in a, wherever a is present."""
    if kind == SOFT_LEAST:
        weight = 1.0 / (1.0 + exp(a - b))
        value = grad * where(b > 0.0, weight * (1.0 - (a - b) * (1.0 - weight)), 0.0)
    elif kind == LEAST:
        value = grad * below(a, b)
    else:
        value = unknown(a + b, kind)
    return value


def measure(sums: Values, intersection: Code, difference: Code) -> Values:
    """(common, a_only, b_only) from the six sums. Those that the two codes do not need may hold anything."""
    core, least, a_shared, b_shared, a_alone, b_alone = sums
    if difference == IGNOREMATCH:
        a_only, b_only = a_alone, b_alone
    elif difference == SUBTRACTMATCH:
        a_only, b_only = hide_rounding(a_shared - least), hide_rounding(b_shared - least)
    elif difference == POOLED_SUBTRACTMATCH:
        a_only, b_only = a_alone + relu(a_shared - b_shared), b_alone + relu(b_shared - a_shared)
    elif difference == EXCESS:
        a_only, b_only = a_alone + hide_rounding(a_shared - least), b_alone + hide_rounding(b_shared - least)
    else:
        a_only, b_only = unknown(core, difference), core

    if intersection == CORE:
        common = core
    elif intersection == MIN:
        common = least
    elif intersection == MAX:
        common = a_shared + b_shared - least
    elif intersection == MEAN:
        common = 0.5 * (a_shared + b_shared)
    elif intersection == POOLED_MIN:
        common = minimum(a_shared, b_shared)
    elif intersection == POOLED_MAX:
        common = maximum(a_shared, b_shared)
    elif intersection == POOLED_GMEAN:
        common = sqrt(a_shared * b_shared)
    elif intersection == POOLED_SOFTMIN:
        common = lesser(a_shared, b_shared) - log(1.0 + exp(-distance(a_shared, b_shared)))
    else:
        common = unknown(core, intersection)

    # A hardware minimum can drop a NaN. The differences come from products, which cannot.
    distinct = a_only + b_only
    return where(distinct == distinct, common, distinct), a_only, b_only


def measure_backward(grads: Values, sums: Values, intersection: Code, difference: Code) -> Values:
    """The gradients of the six sums, from those of (common, a_only, b_only)."""
    common, a_only, b_only = grads
    _core, _least, u, v, _a_alone, _b_alone = sums
    least, a_shared, b_shared = 0.0, 0.0, 0.0
    if intersection == MIN:
        least = common
    elif intersection == MAX:
        least, a_shared, b_shared = -common, common, common
    elif intersection == MEAN:
        a_shared, b_shared = 0.5 * common, 0.5 * common
    elif intersection == POOLED_MIN:
        a_shared, b_shared = feature_term_backward(common, u, v, LEAST), feature_term_backward(common, v, u, LEAST)
    elif intersection == POOLED_MAX:
        a_shared, b_shared = feature_term_backward(common, v, u, LEAST), feature_term_backward(common, u, v, LEAST)
    elif intersection == POOLED_GMEAN:
        by_product = root_backward(common, u * v)
        a_shared, b_shared = by_product * v, by_product * u
    elif intersection == POOLED_SOFTMIN:
        a_shared, b_shared = common * sigmoid(v - u), common * sigmoid(u - v)
    elif intersection != CORE:
        common = unknown(common, intersection)

    if difference == SUBTRACTMATCH or difference == EXCESS:
        least, a_shared, b_shared = least - a_only - b_only, a_shared + a_only, b_shared + b_only
    elif difference == POOLED_SUBTRACTMATCH:
        by_gap = where(u > v, a_only, 0.0) - where(v > u, b_only, 0.0)
        a_shared, b_shared = a_shared + by_gap, b_shared - by_gap
    elif difference != IGNOREMATCH:
        common = unknown(common, difference)
    return common, least, a_shared, b_shared, a_only, b_only


def sign(scalar: Values, model: Code) -> Values:
    """What the model multiplies a scalar by."""
    return (scalar > 0.0) * 1.0 - (scalar < 0.0) * 1.0 if model == UNSIGNED_RATIO else 1.0


def as_used(n: Values, model: Code) -> Values:
    theta, alpha, beta = n.theta, n.alpha, n.beta
    if model == UNSIGNED_RATIO:
        theta, alpha, beta = abs(theta), abs(alpha), abs(beta)
    return theta, alpha, beta


def score(measured: Values, model: Code, n: Values) -> Values:
    common, a_only, b_only = measured
    theta, alpha, beta = as_used(n, model)
    alike, unlike = theta * common, alpha * a_only + beta * b_only
    if model == CONTRAST:
        value = alike - unlike
    elif model == RATIO or model == UNSIGNED_RATIO:
        total = alike + unlike + n.smoothing
        value = where(total == 0.0, 0.0, divide(alike, where(total == 0.0, 1.0, total)))
    else:
        value = unknown(alike, model)
    return value


def score_backward(grad: Values, measured: Values, model: Code, n: Values) -> Values:
    """The gradients of (common, a_only, b_only), and the terms of the gradients of (θ, α, β)."""
    common, a_only, b_only = measured
    theta, alpha, beta = as_used(n, model)
    if model == CONTRAST:
        by_alike, by_unlike = grad, -grad
    elif model == RATIO or model == UNSIGNED_RATIO:
        alike, rest = theta * common, alpha * a_only + beta * b_only + n.smoothing
        inverse = where(alike + rest == 0.0, 0.0, divide(1.0, alike + rest))
        by_alike, by_unlike = grad * inverse * (rest * inverse), -grad * inverse * (alike * inverse)
    else:
        by_alike, by_unlike = unknown(grad, model), grad
    by_theta, by_alpha = common * by_alike * sign(n.theta, model), a_only * by_unlike * sign(n.alpha, model)
    of_measures = theta * by_alike, alpha * by_unlike, beta * by_unlike
    return of_measures, (by_theta, by_alpha, b_only * by_unlike * sign(n.beta, model))


def translate(
    compile_function: Callable[[FunctionType], Any], constant: Callable[[int], Any], primitives: dict[str, Any]
) -> Any:
    """This module for another compiler: the same functions, calling `primitives` and each other's translations.

    A primitive may also stand in for one of the functions.
    """
    module = ModuleType(__name__)
    scope = vars(module)
    scope.update(primitives, Numbers=Numbers, __builtins__=__builtins__)
    for name, value in globals().items():
        if name in primitives:
            continue
        if isinstance(value, int):
            scope[name] = constant(value)
        elif isinstance(value, FunctionType) and value.__module__ == __name__ and value is not translate:
            scope[name] = compile_function(FunctionType(value.__code__, scope))
    return module
