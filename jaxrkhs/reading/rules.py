"""What each operation does to a value's range, slope and curvature along any line.

These are the rules of disciplined convex programming (Grant, Boyd and Ye, 2006), as the chain rule on
intervals. A kink counts as an infinite curvature, and the end of a domain as an infinite slope. One `Traits`
holds for all the elements of a node.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from .graph import Node
from .intervals import LINE, ONE, POSITIVE, ZERO, Interval, either, spanning
from .values import ELEMENTWISE, MOVING

NO, PERHAPS, YES = range(3)
UNKNOWN = 1e6  # The degree of what has no rule. What is known to be no polynomial has ∞.
_NEARLY_ONE = 1 - 1e-6  # As 3 · (1/3) may be.


class Traits(NamedTuple):
    """Each field has an entry for each case. The defaults claim nothing."""

    value: Interval = LINE
    slope: Interval = LINE
    bend: Interval = LINE  # The second derivative.
    degree: Any = UNKNOWN  # As a polynomial.
    kinked: Any = PERHAPS
    nan: Any = PERHAPS  # YES if it is so everywhere.
    order: Any = 0  # |g|^(1/order) is convex. ∞ means that log |g| is.
    log_concave: Any = False  # Of |g|.

    @property
    def convex(self) -> Any:
        return self.bend.lo >= 0

    @property
    def concave(self) -> Any:
        return self.bend.hi <= 0


def constant(value: Interval, nan: Any = NO) -> Traits:
    return Traits(value, ZERO, ZERO, 0, NO, nan, np.inf, True)


def variable(value: Interval, slope: Interval) -> Traits:
    return _completed(Traits(value, slope, ZERO, 1, NO, NO))


def choose(condition: Any, a: Traits, b: Traits) -> Traits:
    if (every := np.all(condition)) or not np.any(condition):
        return a if every else b
    return Traits._make(map(partial(either, condition), a, b))


def apply(node: Node, operands: list[Traits]) -> Traits:
    found = RULES.get(node.op, _unknown)(node, *operands)
    fixed = reduce(np.logical_and, [u.degree == 0 for u in operands], found.degree > 0)
    return choose(fixed, constant(found.value, found.nan), _completed(found))


def _completed(g: Traits) -> Traits:
    """With what each field implies for the others."""
    above, below, strong = g.value.lo >= 0, g.value.hi <= 0, g.order >= _NEARLY_ONE
    bend = _signed(g.bend, above & strong, below & strong)
    convex, concave = bend.lo >= 0, bend.hi <= 0
    order = np.maximum(g.order, (convex & above) | (concave & below) | (convex & concave))
    log_concave = g.log_concave | (concave & above) | (convex & below)
    return g._replace(bend=bend, order=np.where(g.nan == NO, order, 0), log_concave=log_concave)


def _signed(bend: Interval, convex: Any, concave: Any) -> Interval:
    return Interval(
        np.maximum(bend.lo, either(convex, 0, -np.inf)), np.minimum(bend.hi, either(concave, 0, np.inf))
    )


def _unknown(node: Node, *operands: Traits) -> Traits:
    degree = reduce(np.maximum, [u.degree for u in operands], UNKNOWN)
    return Traits(ZERO | ONE, degree=degree, nan=NO) if node.dtype == bool else Traits(degree=degree)


def chain(u: Traits, h: Traits) -> Traits:
    """h(u). The slope and the bend of h are with respect to u."""
    inner = np.where(abs(h.slope).lo > 0, u.kinked, np.minimum(u.kinked, PERHAPS))
    return h._replace(
        slope=h.slope * u.slope,
        bend=h.bend * u.slope.squared() + h.slope * u.bend,
        degree=np.where((h.degree == 0) | (u.degree == 0), 0, h.degree * u.degree),
        kinked=np.maximum(h.kinked, inner),
        nan=np.maximum(h.nan, u.nan),
    )


def _smooth(value: Interval, slope: Interval, bend: Interval, nan: Any = NO) -> Traits:
    return Traits(value, slope, bend, np.inf, NO, nan)


def _rising(fn: Callable[[Any], Any], u: Interval) -> Interval:
    return Interval(fn(u.lo), fn(u.hi))


def _outside(u: Traits) -> Any:
    """Whether it is negative, where a root or a logarithm is NaN."""
    return np.where(u.value.hi < 0, YES, u.value.lo < 0)


def _exp(_: Node, u: Traits) -> Traits:
    e = _rising(np.exp, u.value)
    return chain(u, _smooth(e, e, e))._replace(order=either(u.convex, np.inf, 0), log_concave=u.concave)


def _log(_: Node, u: Traits) -> Traits:
    inside = _rising(lambda end: np.maximum(end, 0) + 0.0, u.value)
    slope, positive = Interval(1 / inside.hi, 1 / inside.lo), u.value.lo >= 0
    g = chain(u, _smooth(_rising(np.log, inside), slope, -slope.squared(), _outside(u)))
    return g._replace(bend=_signed(g.bend, positive & (u.order == np.inf), positive & u.log_concave))


def _pow(node: Node, u: Traits, exponent: Traits) -> Traits:
    p, t = exponent.value, u.value
    nan = np.maximum(np.where(p.is_whole, NO, _outside(u)), exponent.nan)
    h = _smooth(t**p, p * t ** (p - ONE), p * (p - ONE) * t ** (p - ONE - ONE), nan)
    wall = h._replace(value=h.value | POSITIVE, slope=h.slope | -POSITIVE, bend=h.bend | POSITIVE)
    h = choose(nan == NO, h, choose(h.concave, h._replace(value=h.value | -POSITIVE), wall))
    inverse = either((p.hi < 0) & u.log_concave, np.inf, 0)
    order = np.where(p.lo > 0, u.order * p.lo, inverse)
    tip = (p.lo < 1) & (abs(t).lo == 0) & (order < np.inf)
    g = chain(
        u,
        h._replace(
            degree=either(p.is_whole & (p.lo >= 0), p.lo, either(p.lo == p.hi, np.inf, UNKNOWN)),
            kinked=np.where(tip, np.where(abs(order - 1) < 1e-6, YES, PERHAPS), NO),
            order=order,
            log_concave=((p.lo > 0) & u.log_concave) | ((p.hi < 0) & (u.order == np.inf)),
        ),
    )
    # Among several exponents, a whole one would be defined where the others are NaN.
    mixed = (t.lo < 0) & (p.lo < p.hi) & (np.floor(p.hi) >= p.lo)
    return choose(mixed | (exponent.degree > 0), _unknown(node, u, exponent), g)


def _abs(node: Node, u: Traits) -> Traits:
    g = chain(u, Traits(abs(u.value), -ONE | ONE, POSITIVE, np.inf, YES, NO, u.order, u.log_concave))
    return choose(u.value.lo >= 0, u, choose(u.value.hi <= 0, _neg(node, u), g))


def _log_ndtr(_: Node, u: Traits) -> Traits:
    return chain(u, _smooth(_rising(special.log_ndtr, u.value), POSITIVE, -ONE | ZERO))


def _lgamma(_: Node, u: Traits) -> Traits:
    g = chain(u, _smooth(LINE, _rising(special.digamma, u.value), POSITIVE))
    return choose(u.value.lo > 0, g, Traits(degree=np.inf))


def _curve(lo: float, hi: float, _: Node, u: Traits) -> Traits:
    return chain(u, _smooth(spanning(lo, hi), LINE, LINE))


def _neg(_: Node, u: Traits) -> Traits:
    return u._replace(value=-u.value, slope=-u.slope, bend=-u.bend)


def _worst(u: Traits, v: Traits) -> tuple[Any, Any, Any]:
    return np.maximum(u.degree, v.degree), np.maximum(u.kinked, v.kinked), np.maximum(u.nan, v.nan)


def _order_of_sum(u: Traits, v: Traits) -> Any:
    """Minkowski's inequality. It holds for their maximum too."""
    both, order = u.value | v.value, np.minimum(u.order, v.order)
    return np.where(((both.lo >= 0) | (both.hi <= 0)) & (order >= _NEARLY_ONE), order, 0)


def _add(_: Node, u: Traits, v: Traits) -> Traits:
    log_concave = (u.value.is_zero & v.log_concave) | (v.value.is_zero & u.log_concave)
    sums = u.value + v.value, u.slope + v.slope, u.bend + v.bend
    return Traits(*sums, *_worst(u, v), _order_of_sum(u, v), log_concave)


def _mul(_: Node, u: Traits, v: Traits) -> Traits:
    slope, bend = v.value * u.slope + u.value * v.slope, v.value * u.bend + u.value * v.bend
    cross, scaled, least = u.slope * v.slope, (u.degree == 0) | (v.degree == 0), np.minimum(u.order, v.order)
    kinked, nan = _worst(u, v)[1:]
    return Traits(
        u.value * v.value,
        slope,
        bend + cross + cross,
        np.where((u.value.is_zero | v.value.is_zero) & (nan == NO), 0, u.degree + v.degree),
        np.where(scaled, kinked, np.minimum(kinked, PERHAPS)),
        nan,
        np.where(scaled | (least == np.inf), least, 0),
        u.log_concave & v.log_concave,
    )


def hull(u: Traits, v: Traits) -> Traits:
    """Either of the two, by a choice that does not vary."""
    degree, kinked, _ = _worst(u, v)
    nan = np.where(u.nan == v.nan, u.nan, PERHAPS)
    shapes = np.minimum(u.order, v.order), u.log_concave & v.log_concave
    return Traits(u.value | v.value, u.slope | v.slope, u.bend | v.bend, degree, kinked, nan, *shapes)


def _max(_: Node, u: Traits, v: Traits) -> Traits:
    both = hull(u, v)
    value = Interval(np.maximum(u.value.lo, v.value.lo), both.value.hi)
    order = either(both.value.lo >= 0, both.order, 0)
    g = Traits(value, both.slope, both.bend + POSITIVE, np.inf, YES, NO, order)
    g = choose(u.value.lo >= v.value.hi, u, choose(v.value.lo >= u.value.hi, v, g))
    return g._replace(nan=np.maximum(u.nan, v.nan))


def _compare(node: Node, u: Traits, _: Traits) -> Traits:
    """With 0. A NaN compares as false."""
    ends = [ELEMENTWISE[node.op](end, 0) for end in (u.value.lo, u.value.hi)]
    always = ends[0] & ends[1] & (u.nan == NO)
    never = (~ends[0] & ~ends[1] & ((u.value.hi <= 0) | (u.value.lo >= 0))) | (u.nan == YES)
    return choose(
        always | never, constant(spanning(always & ~never)), Traits(ZERO | ONE, degree=np.inf, nan=NO)
    )


def _defined(_: Node, u: Traits) -> Traits:
    return choose(
        u.nan == PERHAPS, Traits(ZERO | ONE, degree=np.inf, nan=NO), constant(spanning(u.nan == NO))
    )


def _select(_: Node, which: Traits, *cases: Traits) -> Traits:
    found, first, last = cases[0], np.minimum(which.value.lo, len(cases) - 1), which.value.hi
    for k, case in enumerate(cases[1:], 1):
        found = choose(first >= k, case, choose(last >= k, hull(found, case), found))
    jumps = Traits(found.value, degree=np.maximum(which.degree, found.degree), nan=found.nan)
    return choose(which.degree == 0, found, jumps)


def _moved(node: Node, *operands: Traits, data: slice = slice(None)) -> Traits:
    """Each element is one of those of the `data`. The other operands say which."""
    indices = [u.degree == 0 for i, u in enumerate(operands) if i not in range(len(operands))[data]]
    found, fill = reduce(hull, operands[data]), node.params.get("fill_value")
    found = found if fill is None or fill != fill else hull(found, constant(spanning(fill)))
    return choose(reduce(np.logical_and, indices, True), found, _unknown(node, *operands))


def _summed(node: Node, u: Traits, count: Interval | None = None) -> Traits:
    size = math.prod(node.operands[0].shape) / max(math.prod(node.shape), 1)
    count = count or spanning(size)
    sums = count * u.value, count * u.slope, count * u.bend
    return Traits(*sums, u.degree, u.kinked, np.minimum(u.nan, PERHAPS), _order_of_sum(u, u))


def _dot(node: Node, u: Traits, v: Traits) -> Traits:
    axes = node.params["dimension_numbers"][0][0]
    return _summed(
        node, _completed(_mul(node, u, v)), spanning(math.prod(node.operands[0].shape[i] for i in axes))
    )


def _scatter_add(node: Node, u: Traits, where: Traits, v: Traits) -> Traits:
    updates = _summed(node, v, spanning(0.0, math.prod(node.operands[2].shape)))
    return choose(where.degree == 0, _add(node, u, updates), _unknown(node, u, where, v))


RULES: dict[str, Callable[..., Traits]] = {
    "add": _add,
    "neg": _neg,
    "mul": _mul,
    "pow": _pow,
    "exp": _exp,
    "log": _log,
    "abs": _abs,
    "max": _max,
    "log_ndtr": _log_ndtr,
    "lgamma": _lgamma,
    "defined": _defined,
    "select_n": _select,
    **dict.fromkeys(["gt", "ge", "eq"], _compare),
    **dict.fromkeys(["sin", "cos", "tanh", "erf"], partial(_curve, -1.0, 1.0)),
    **dict.fromkeys(["atan", "asinh", "sinh", "erfc"], partial(_curve, -np.inf, np.inf)),
    **dict.fromkeys(["floor", "ceil", "round", "rem", "tan"], lambda *_: Traits(degree=np.inf)),
    # Its derivatives may be anything, and a gap rests on them too.
    "custom": lambda _, u: Traits(u.value, degree=u.degree, nan=u.nan),
    "reduce_sum": _summed,
    "cumsum": lambda node, u: _summed(node, u, spanning(1.0, node.shape[node.params["axis"]])),
    **dict.fromkeys(["reduce_max", "cummax"], lambda node, u: _max(node, u, u)),
    "dot_general": _dot,
    "scatter-add": _scatter_add,
    **dict.fromkeys([*MOVING, "copy", "pad", "tile"], _moved),
    **dict.fromkeys(["gather", "dynamic_slice"], partial(_moved, data=slice(1))),
    "dynamic_update_slice": partial(_moved, data=slice(2)),
    "scatter": partial(_moved, data=slice(0, 3, 2)),
}
