"""The traits of a formula: by the rules, and where they fail, piece by piece between the places where it switches."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .formula import COMPARISONS, is_known, varies
from .graph import Node, cone
from .intervals import LINE, ONE, POSITIVE, Interval, either, spanning
from .places import find_places, is_curved, is_switch
from .rules import NO, PERHAPS, YES, Traits, apply, chain, choose, constant, variable
from .values import ELEMENTWISE, evaluate

_MOST_NODES = 100  # In a part of a formula that is read piece by piece.
_MARGIN = 64 * np.finfo(float).eps  # Relative, between a piece and the place where it ends.
_NOTHING = 1e-30


def frontier(outputs: Sequence[Node]) -> list[Node]:
    """The known nodes that the others read."""
    read = {u for node in cone(outputs) if not is_known(node) for u in node.operands}
    return sorted(filter(is_known, read | set(outputs)), key=lambda node: node.number)


def known_traits(values: np.ndarray, by_case: bool = False) -> Traits:
    table = values.reshape(len(values) if by_case else 1, -1)
    if not isinstance(table, np.ndarray) or table.dtype.kind not in "biuf" or not table.size:
        return constant(LINE, PERHAPS)
    lo, hi = (ends.astype(float) for ends in (table.min(1), table.max(1)))
    bad = np.isnan(lo)
    nan = np.where(bad, np.where(np.isnan(table).all(1), YES, PERHAPS), NO) if bad.any() else NO
    return constant(either(bad, LINE, Interval(lo, hi)), nan)


@np.errstate(all="ignore")
def interpret(outputs: Sequence[Node], given: dict[Node, Traits], eps: float) -> list[Traits]:
    """Pieces must meet to within a few of the roundings `eps` of the formula's constants."""
    traits = dict(given)
    for node in cone(outputs, given):
        traits[node] = found = apply(node, [traits[u] for u in node.operands])
        kinked = np.any(found.kinked) and is_curved(node) and node.op not in ("abs", "max")
        if (kinked or not np.all(found.convex | found.concave)) and (root := _root(node)):
            others = tuple(
                own for own in cone([node], [root, *_fixed(node)]) for own in own.operands if not varies(own)
            )
            table = np.array(np.broadcast_arrays(*(_row(traits[own]) for own in (root, *others))))
            h = _by_pieces(node, root, others, table.tobytes(), eps)
            new = chain(traits[root], h)
            new = new._replace(
                order=found.order, log_concave=found.log_concave, degree=np.minimum(new.degree, found.degree)
            )
            traits[node] = choose(new.convex | new.concave, new, found)
    return [traits[node] for node in outputs]


def degree(output: Node) -> float:
    """As a polynomial in the variables, whatever the other inputs are."""
    known, free = frontier([output]), variable(LINE, -ONE | ONE)
    values = evaluate(cone(known), {})
    given = {u: free if varies(u) else constant(LINE) for u in cone([output]) if u.op == "input"}
    given |= {u: known_traits(values[u]) for u in known}
    return float(np.max(interpret([output], given, 0.0)[0].degree))


def _row(traits: Traits) -> np.ndarray:
    return np.array(np.broadcast_arrays(traits.value.lo, traits.value.hi, traits.nan), float).reshape(3, -1)


@functools.lru_cache(4096)
def _ancestors(node: Node) -> tuple[Node, ...]:
    """Itself, and then each node through whose elements alone its own depend on the variable."""
    if node.op not in ELEMENTWISE or not varies(node):
        return (node,)
    first, *others = (_ancestors(u) for u in node.operands if varies(u))
    return node, *(u for u in first[:_MOST_NODES] if all(u in own for own in others))


def _fixed(node: Node) -> set[Node]:
    return {own for own in cone([node]) if not varies(own)}


def _part(node: Node, root: Node) -> list[Node]:
    return list(filter(varies, cone([node], [root])))


@functools.lru_cache(4096)
def _root(node: Node) -> Node | None:
    """The nearest of those that comes before every switch, if pieces can tell more than the rules."""
    _, *above = _ancestors(node)
    if not above or node.op in (*COMPARISONS, "neg", "copy", "custom"):
        return None
    part = _part(node, above[-1])
    root = next((u for u in above if not any(map(is_switch, _part(u, above[-1])))), above[-1])
    return root if len(part) <= _MOST_NODES and any(map(is_curved, _part(node, root))) else None


def _cuts(nodes: list[Node], root: Node, given: dict[Node, Traits], span: Interval) -> np.ndarray:
    """For each case, a sorted column that is filled up with ∞. A wrong or missing one only loses a proof."""
    cases = len(span.lo)
    typical = {u: np.clip(0.5, own.value.lo, own.value.hi) for u, own in given.items()}
    along = lambda line, t: {u: own[line] for u, own in typical.items()} | {root: t}
    line, t = find_places(
        [own for own in nodes if is_switch(own) or (is_curved(own) and own.op == "mul")],
        along,
        cases,
        peaks=False,
    )
    repeated = np.append(False, (np.diff(line) == 0) & (np.diff(t) <= 4 * _MARGIN * np.abs(t[1:])))[: len(t)]
    line, t = (own[~repeated & (span.lo[line] < t) & (t < span.hi[line])] for own in (line, t))
    rank = np.arange(len(line)) - np.searchsorted(line, line)
    cuts = np.full((rank.max(initial=0) + 1, cases), np.inf)
    cuts[rank, line] = t
    return cuts


def _summands(node: Node, root: Node, sign: int = 1) -> Iterator[tuple[Node, int]]:
    """Those that may switch. The others are the same on both sides of a cut, even if they are not known."""
    if node is root or not any(map(is_switch, _part(node, root))):
        return
    if node.op in ("add", "neg"):
        for u in node.operands:
            yield from _summands(u, root, -sign if node.op == "neg" else sign)
    else:
        yield node, sign


@functools.lru_cache(256)
def _by_pieces(node: Node, root: Node, others: tuple[Node, ...], table: bytes, eps: float) -> Traits:
    """The node as a function of its root."""
    (lo, hi, _), *rows = np.frombuffer(table).reshape(len(others) + 1, 3, -1)
    traits = {u: constant(Interval(*row[:2]), row[2]) for u, row in zip(others, rows, strict=True)}
    cuts = _cuts(nodes := _part(node, root), root, traits, Interval(lo, hi))
    real, k = cuts < np.inf, len(cuts)
    at = np.where(real, cuts, 0)
    margin = _MARGIN * np.abs(at) + 1e-100
    below, above = at - margin, at + margin
    # A piece that a case lacks repeats its last one.
    starts = np.maximum.accumulate(np.vstack([lo, np.where(real, above, -np.inf)]))
    ends = np.vstack([np.where(real, below, hi), hi])
    points = [below, at, above]
    traits[root] = variable(Interval(np.vstack([starts, *points]), np.vstack([ends, *points])), ONE)
    for own in nodes:
        traits[own] = apply(own, [traits[u] for u in own.operands])

    def rows_of(found: Any, part: slice) -> Any:
        if isinstance(found, Traits | Interval):
            fields = found if isinstance(found, Traits) else (found.lo, found.hi)
            return type(found)(*(rows_of(own, part) for own in fields))
        return np.broadcast_to(found, (4 * k + 1, len(lo)))[part]

    sides = [slice((j + 1) * k + 1, (j + 2) * k + 1) for j in range(3)]
    pieces, whole = rows_of(traits[node], slice(k + 1)), [rows_of(traits[node], own) for own in sides]
    switching = [spanning(0), spanning(0)]
    for u, sign in _summands(node, root):
        switching = [
            total + spanning(sign) * own for total, own in zip(switching, traits[u][:2], strict=True)
        ]
    values, slopes = ([rows_of(own, side) for side in sides] for own in switching)
    return _joined(pieces, whole, values, slopes, np.where(real, at, math.nan), 8 * eps + 16 * _MARGIN)


def _joined(
    pieces: Traits,
    whole: list[Traits],
    values: list[Interval],
    slopes: list[Interval],
    cuts: np.ndarray,
    tol: float,
) -> Traits:
    """The lists hold what lies just below each cut, at it, and just above. NaN and ∞ may end the domain."""
    is_live = lambda g: (g.nan != YES) & (g.value.lo < np.inf)
    live, real, least = is_live(pieces), ~np.isnan(cuts), lambda own: abs(own).lo
    before, after, there = live[:-1] & real, live[1:] & real, is_live(whole[1]) & real
    inner = before & after
    steep = np.maximum(before * least(whole[0].slope), after * least(whole[2].slope))
    steep = np.fmax(steep, np.maximum(*(np.where(inner, least(own), 0) for own in slopes[::2])))
    size = np.fmax(least(values[1]), least(whole[1].value)) + np.nan_to_num(steep * np.abs(cuts), posinf=0)
    slack = tol * np.nan_to_num(size, posinf=0) + _NOTHING
    broken = (inner & ~there) | (there & ~before & ~after)
    for side, value in zip((before, after), values[::2], strict=True):
        step = values[1] - value
        broken |= side & there & ((step.lo < -slack) | (inner & (step.hi > slack)))
    broken = (
        broken.any(0)
        | (live[0] + np.sum(live[1:] & ~live[:-1], 0) != 1)
        | (pieces.value.hi == -np.inf).any(0)
    )

    turn, slack = (
        slopes[2] - slopes[0],
        tol * np.nan_to_num(least(slopes[0]) + least(slopes[2]), posinf=0) + _NOTHING,
    )
    rises, falls = (inner & (turn.hi > slack)).any(0), (inner & (turn.lo < -slack)).any(0)
    curving = (4 * _MARGIN * np.abs(cuts) + 4e-100) * (least(whole[0].bend) + least(whole[2].bend))
    kinked = np.where(inner & (abs(turn).hi > slack + curving), np.where(least(turn) > 0, YES, PERHAPS), NO)
    over = lambda own: Interval(
        own.lo.min(0, where=live, initial=np.inf), own.hi.max(0, where=live, initial=-np.inf)
    )
    widened = lambda own, down, up: own + Interval(either(down, -np.inf, 0), either(up, np.inf, 0))
    walled = ~live.all(0)
    bend = widened(over(pieces.bend), falls, rises | walled)
    slope = widened(over(pieces.slope), ~live[0], ~live[-1])
    polynomial = (bend.lo == bend.hi) & np.isfinite(bend.lo)
    found = Traits(
        either(walled, over(pieces.value) + POSITIVE, over(pieces.value)),
        slope,
        bend,
        np.where(polynomial, np.where(bend.lo != 0, 2, ~slope.is_zero), np.inf),
        np.maximum(np.maximum(kinked.max(0), pieces.kinked.max(0, where=live, initial=NO)), walled),
        np.minimum(np.maximum(pieces.nan.max(0), np.where(real, whole[1].nan, NO).max(0)), PERHAPS),
    )
    return choose(broken, Traits(degree=np.inf), found)
