"""Where to sample a loss that has no proof: at the places that its formula points to."""

import math
from functools import partial
from typing import Any

import numpy as np

from ...core import by_row, frozen, is_traced, namespace, take_rows
from ...reading.graph import cone
from ...reading.places import find_places, is_curved
from ...reading.values import Values, to_host
from ..coupled import CoupledTerm
from ..term import RowTerm
from .formula import formula_of, live_rows

_ROWS = 32  # Whose places are sought, besides those with extreme data.
_PLACES, _OUTPUTS, _NODES = 256, 4, 128
_WORK = 2**16  # A coupled loss's size, in elements, times the number of its nodes whose places are sought.


def row_places(term: RowTerm) -> tuple[Any, Any]:
    """Rows, and a place for each, in batches of the term's own size."""
    (formula, leaves), (n, *outputs) = formula_of(term := frozen(term), lambda _: False), term.shape
    rng, live = np.random.default_rng(0), live_rows(term.share)
    curved = list(filter(is_curved, cone([formula.loss])))
    curved, rows = curved[:: 1 + len(curved) // _NODES], np.zeros(1, int)
    if live.size and (columns := [own.reshape(n, -1)[live, 0] for own in formula.columns(leaves)]):
        ends = [end for own in columns for end in (own.argmin(), own.argmax())]
        drawn = rng.choice(len(live), min(len(live), _ROWS, 4 * _NODES // (1 + len(curved))), replace=False)
        rows = take_rows(live, namespace(ends).array([*ends, *drawn]))
    values = formula.values(leaves, rows)
    cases, points = np.arange(len(rows)), np.zeros((len(rows), *outputs))

    def along(axis: Any, line: Any, t: Any) -> Values:
        case, point = take_rows((cases, points), line)
        known = {node: take_rows(own, case) if len(own) > 1 else own for node, own in values.items()}
        return known | {formula.f: point + by_row(t, point) * axis}

    # Each output in turn moves to its own places, so a feature that needs several to move is found too.
    axes: Any = np.eye(outputs[0])[:_OUTPUTS, None] if outputs else np.ones(1)
    for i, axis in enumerate(axes, 1):
        line, t = find_places(
            curved, partial(along, axis), len(cases), size=_PLACES if is_traced(term) else None
        )
        xp, found = namespace(t, points), along(axis, line, t)[formula.f]
        cases, points = xp.append(cases, take_rows(cases, line)), xp.concatenate([points, found])
        cases, points = take_rows(
            (cases, points), rng.permutation(len(cases))[: _PLACES // 4 if i < len(axes) else None]
        )
    chosen = np.resize(np.arange(len(cases)), (-(-len(cases) // n), n))
    return take_rows(rows, cases[chosen]).astype(np.int32), points[chosen].astype(term.share.dtype)


def line_places(term: CoupledTerm, centre: Any, direction: Any, most: int) -> Any:
    """`most` distances along a line. NaN fills those that are not needed."""
    term, centre, direction = frozen((term, to_host(centre), to_host(direction)))
    formula, leaves = formula_of(term, lambda _: False)
    values = formula.values(leaves, None)
    nodes, size = cone([formula.loss], values), lambda nodes: sum(math.prod(own.shape) for own in nodes)
    # Those that sum over the rows come first, since the other probes are blind to them.
    curved = sorted(filter(is_curved, nodes), key=lambda node: size(node.operands))
    along = lambda _, t: values | {formula.f: centre[None] + by_row(t, centre[None]) * direction[None]}
    t = find_places(curved[: min(most, _WORK // size(nodes))], along, 1, size=most)[1]
    return namespace(t).append(t, np.full(most, np.nan))[:most].astype(centre.dtype)
