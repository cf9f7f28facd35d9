"""A part of a formula as a function of one inner value, its root, between the places where it switches.

It is convex if each piece is, if the pieces meet, and if its slope does not fall where they do.
"""

import functools
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from .formula import COMPARISONS, varies
from .graph import Node
from .intervals import ONE, ZERO, Interval, either, spanning
from .places import find_places, is_curved, is_switch
from .rules import NO, PERHAPS, YES, Traits, apply, chain, choose, constant, variable
from .values import ELEMENTWISE

_MOST_NODES = 100  # Between a node and its root.
_MARGIN = 64 * np.finfo(float).eps  # Relative, between a piece and the cut where it ends.
_NOTHING = 1e-30


class _Cuts(NamedTuple):
    """Each field has a row for each cut. The lists hold what lies just below it, at it, and just above."""

    place: np.ndarray  # NaN for a cut that a case lacks.
    whole: list[Traits]
    values: list[Interval]  # Of the summands that may switch.
    slopes: list[Interval]


def part_of(node: Node) -> tuple[Node, ...]:
    """Its root and then the nodes up to it, if pieces can tell more than the rules.

    Its elements depend on the variable through the root's alone. Of such nodes, the root is the nearest that
    comes before every switch.
    """
    if node.op in (*COMPARISONS, "neg", "copy", "custom") or not varies(node):
        return ()
    front, passed, part, switched = {node}, list[Node](), tuple[Node, ...](), True
    while len(passed) < _MOST_NODES and (last := max(front, key=lambda own: own.number)).op in ELEMENTWISE:
        passed.append(last)
        front, switched = front - {last} | set(filter(varies, last.operands)), switched or is_switch(last)
        if switched and len(front) == 1:
            part, switched = (*front, *passed[::-1]), False
    return part if any(map(is_curved, part[1:])) and all(own.op != "defined" for own in part[1:]) else ()


def by_pieces(part: tuple[Node, ...], traits: dict[Node, Traits], eps: float) -> Traits:
    others = tuple(u for own in part[1:] for u in own.operands if not varies(u))
    given = (traits[u] for u in (part[0], *others))
    ranges = (np.reshape(np.broadcast_arrays(g.value.lo, g.value.hi, g.nan), (3, -1)) for g in given)
    table = np.array(np.broadcast_arrays(*ranges), float)
    found = chain(root := traits[part[0]], _of_its_root(part, others, table.tobytes(), eps))
    # A test of a root that is NaN gives a number, of which the pieces know nothing.
    tested = any(own.op in COMPARISONS for own in part[1:])
    return choose(tested & (root.nan != NO), Traits(), found)


def _cuts(nodes: list[Node], root: Node, given: dict[Node, Traits], span: Interval) -> np.ndarray:
    """For each case, a sorted column that is filled up with ∞. A wrong or missing one only loses a proof."""
    cases = len(span.lo)
    typical = {u: np.clip(0.5, own.value.lo, own.value.hi) for u, own in given.items()}
    along = lambda line, t: {u: own[line] for u, own in typical.items()} | {root: t}
    watched = [own for own in nodes if is_switch(own) or (is_curved(own) and own.op == "mul")]
    line, t = find_places(watched, along, cases, peaks=False)
    order = np.lexsort((t, line))
    line, t = line[order], t[order]
    repeated = np.append(False, (np.diff(line) == 0) & (np.diff(t) <= 4 * _MARGIN * np.abs(t[1:])))[: len(t)]
    line, t = (own[~repeated & (span.lo[line] < t) & (t < span.hi[line])] for own in (line, t))
    rank = np.arange(len(line)) - np.searchsorted(line, line)
    cuts = np.full((rank.max(initial=0) + 1, cases), np.inf)
    cuts[rank, line] = t
    return cuts


def _summands(nodes: list[Node]) -> dict[Node, float]:
    """Those of the last that may switch, with their factors. The others are equal on both sides of a cut."""
    switching, factors = set[Node](), defaultdict(float, {nodes[-1]: 1.0})
    for node in nodes:
        if is_switch(node) or switching.intersection(node.operands):
            switching.add(node)
    for node in nodes[::-1]:
        if node.op in ("add", "neg"):
            factor = factors.pop(node, 0) * (-1 if node.op == "neg" else 1)
            for u in node.operands:
                factors[u] += factor
    return {node: factor for node, factor in factors.items() if factor and node in switching}


@functools.lru_cache(256)
def _of_its_root(part: tuple[Node, ...], others: tuple[Node, ...], table: bytes, eps: float) -> Traits:
    """The pieces, and the three points at each cut, go through the rules together, as rows."""
    (lo, hi, _), *ranges = np.frombuffer(table).reshape(len(others) + 1, 3, -1)
    traits = {u: constant(Interval(*own[:2]), own[2]) for u, own in zip(others, ranges, strict=True)}
    (root, *nodes), node = part, part[-1]
    cuts = _cuts(nodes, root, traits, Interval(lo, hi))
    real, k = cuts < np.inf, len(cuts)
    at = np.where(real, cuts, 0)
    below, _, above = points = [at + side * (_MARGIN * np.abs(at) + 1e-100) for side in (-1, 0, 1)]
    # A piece that a case lacks repeats its last one.
    starts = np.maximum.accumulate(np.vstack([lo, np.where(real, above, -np.inf)]))
    ends = np.vstack([np.where(real, below, hi), hi])
    traits[root] = variable(Interval(np.vstack([starts, *points]), np.vstack([ends, *points])), ONE)

    def rows(found: Any, index: Any) -> Any:
        if isinstance(found, Traits | Interval):
            fields = found if isinstance(found, Traits) else (found.lo, found.hi)
            return type(found)(*(rows(own, index) for own in fields))
        return np.broadcast_to(found, (4 * k + 1, len(lo)))[index]

    # Beside a cut, rounding may tie two branches. So a switch there goes the way that it does on that piece.
    deciding = np.r_[: k + 1, :k, 2 * k + 1 : 3 * k + 1, 1 : k + 1]
    for own in nodes:
        traits[own] = here = apply(own, operands := [traits[u] for u in own.operands])
        if own.op in ("abs", "max", *COMPARISONS):
            decided = apply(own, [g._replace(value=rows(g.value, deciding)) for g in operands])
            traits[own] = decided if own.op in COMPARISONS else decided._replace(value=here.value)

    sides = lambda found: [rows(found, slice(j * k + 1, (j + 1) * k + 1)) for j in (1, 2, 3)]
    value = slope = ZERO
    for u, factor in _summands(nodes).items():
        value, slope = value + spanning(factor) * traits[u].value, slope + spanning(factor) * traits[u].slope
    found = _Cuts(np.where(real, at, np.nan), sides(traits[node]), sides(value), sides(slope))
    pieces, tol = rows(traits[node], slice(k + 1)), 8 * eps + 16 * _MARGIN
    return choose(_is_broken(pieces, found, tol), Traits(degree=np.inf), _joined(pieces, found, tol))


def _is_live(g: Traits) -> Any:
    """NaN and ∞ may end the domain."""
    return (g.nan != YES) & (g.value.lo < np.inf)


def _least(own: Interval) -> Any:
    return abs(own).lo


def _is_broken(pieces: Traits, cuts: _Cuts, tol: float) -> Any:
    """Whether it jumps, or its domain is not one interval. At an end of the domain it may jump up."""
    (place, whole, values, slopes), live = cuts, _is_live(pieces)
    before, after, there = (own & ~np.isnan(place) for own in (live[:-1], live[1:], _is_live(whole[1])))
    inner = before & after
    steep = np.maximum(before * _least(whole[0].slope), after * _least(whole[2].slope))
    steep = np.fmax(steep, np.where(inner, np.maximum(_least(slopes[0]), _least(slopes[2])), 0))
    size = np.fmax(_least(values[1]), _least(whole[1].value)) + np.nan_to_num(steep * np.abs(place), posinf=0)
    slack = tol * np.nan_to_num(size, posinf=0) + _NOTHING
    broken = (inner & ~there) | (there & ~before & ~after)
    for side, value in zip((before, after), values[::2], strict=True):
        step = values[1] - value
        broken |= side & there & ((step.lo < -slack) | (inner & (step.hi > slack)))
    stretches = live[0] + np.sum(live[1:] & ~live[:-1], 0)
    return broken.any(0) | (stretches != 1) | (pieces.value.hi == -np.inf).any(0)


def _joined(pieces: Traits, cuts: _Cuts, tol: float) -> Traits:
    (place, whole, _, slopes), live = cuts, _is_live(pieces)
    real, walled = ~np.isnan(place), ~live.all(0)
    inner, turn = real & live[:-1] & live[1:], slopes[2] - slopes[0]
    slack = tol * np.nan_to_num(_least(slopes[0]) + _least(slopes[2]), posinf=0) + _NOTHING
    rises, falls = (inner & (turn.hi > slack)).any(0), (inner & (turn.lo < -slack)).any(0)
    curving = 4 * (_MARGIN * np.abs(place) + 1e-100) * (_least(whole[0].bend) + _least(whole[2].bend))
    kinked = np.where(inner & (abs(turn).hi > slack + curving), np.where(_least(turn) > 0, YES, PERHAPS), NO)

    def overall(own: Interval, down: Any, up: Any) -> Interval:
        lo, hi = own.lo.min(0, where=live, initial=np.inf), own.hi.max(0, where=live, initial=-np.inf)
        return Interval(either(down, -np.inf, lo), either(up, np.inf, hi))

    bend, slope = overall(pieces.bend, falls, rises | walled), overall(pieces.slope, ~live[0], ~live[-1])
    polynomial = (bend.lo == bend.hi) & np.isfinite(bend.lo)
    return Traits(
        overall(pieces.value, False, walled),
        slope,
        bend,
        np.where(polynomial, np.where(bend.lo != 0, 2, ~slope.is_zero), np.inf),
        np.maximum(np.maximum(kinked.max(0), pieces.kinked.max(0, where=live, initial=NO)), walled),
        np.minimum(np.maximum(pieces.nan.max(0), np.where(real, whole[1].nan, NO).max(0)), PERHAPS),
    )
