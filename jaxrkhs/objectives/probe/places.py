"""Where to sample a loss that has no proof: at the places that its formula points to."""

import math
from functools import partial
from typing import Any

import jax
import numpy as np

from ...core import PyTree, by_row, is_traced
from ...reading.graph import cone
from ...reading.places import find_places, is_curved, on_the_host
from ...reading.values import Values
from ..coupled import CoupledTerm
from ..term import RowTerm
from .formula import formula_of, live_rows

_ROWS = 32  # Whose places are sought, besides those with extreme data.
_PLACES, _OUTPUTS, _NODES = 256, 4, 128
_WORK = 2**16  # A coupled loss's size, in elements, times the number of its nodes whose places are sought.


def row_places(term: RowTerm) -> tuple[Any, Any]:
    """Rows, and a place for each, in batches of the term's own size."""
    n, dtype, batches = term.shape[0], term.share.dtype, -(-_PLACES // term.shape[0])
    axes: Any = np.eye(term.shape[1])[:_OUTPUTS] if term.shape[1:] else np.ones(1)
    (formula, leaves), exact = formula_of(term, lambda _: False), not is_traced(term)

    def search(leaves: list[Any], share: np.ndarray) -> PyTree:
        rng, curved = np.random.default_rng(0), list(filter(is_curved, cone([formula.loss])))
        live, curved = live_rows(share), curved[:: 1 + len(curved) // _NODES]
        columns = [own.reshape(n, -1)[live, 0] for own in formula.columns(leaves) if live.size]
        ends = [pick(own) for own in columns for pick in (np.argmin, np.argmax)]
        few = (
            live[np.unique([*ends, *rng.choice(len(live), min(_ROWS, 4 * _NODES // (1 + len(curved))))])]
            if columns
            else np.zeros(1, int)
        )
        values, rows = formula.values(leaves, few, exact), np.arange(len(few))
        points = np.zeros((len(rows), *term.shape[1:]))

        def along(axis: Any, line: np.ndarray, t: np.ndarray) -> Values:
            known = {node: own[rows[line]] if len(own) > 1 else own for node, own in values.items()}
            return known | {formula.f: points[line] + np.multiply.outer(t, axis)}

        # Each output in turn moves to its own places, so a feature that needs several to move is found too.
        for i, axis in enumerate(axes, 1):
            line, t = find_places(curved, partial(along, axis), len(rows))
            rows, points = (
                np.append(rows, rows[line]),
                np.concatenate([points, along(axis, line, t)[formula.f]]),
            )
            kept = rng.permutation(len(rows))[: _PLACES // 4 if i < len(axes) else None]
            rows, points = rows[kept], points[kept]
        chosen = np.resize(np.arange(len(rows)), (-(-len(rows) // n), n))
        return few[rows][chosen].astype(np.int32), points[chosen].astype(dtype)

    like = jax.ShapeDtypeStruct((batches, n), np.int32), jax.ShapeDtypeStruct((batches, *term.shape), dtype)
    return on_the_host(search, like, leaves, term.share)


def line_places(term: CoupledTerm, centre: Any, directions: Any, most: int) -> Any:
    """`most` pairs of a direction's number and a distance along it. NaN fills those that are not needed."""
    (formula, leaves), exact = formula_of(term, lambda _: False), not is_traced(term, centre, directions)

    def search(leaves: list[Any], centre: np.ndarray, directions: np.ndarray) -> Any:
        values = formula.values(leaves, np.zeros(1, int), exact)
        nodes, size = cone([formula.loss], values), lambda nodes: sum(math.prod(own.shape) for own in nodes)
        # Those that sum over the rows come first, since the other probes are blind to them.
        curved = sorted(filter(is_curved, nodes), key=lambda node: size(node.operands))
        along = lambda line, t: values | {formula.f: centre + by_row(t, directions) * directions[line]}
        found = np.zeros((0, 2))
        for node in curved[: _WORK // size(nodes)]:
            if len(found) < most:
                new = np.transpose(find_places([node], along, len(directions), most=2))
                found = np.vstack([found, new[:: 3 if size(node.operands) > 8 else 1]])
        return np.vstack([found, np.full((most, 2), np.nan)])[:most].astype(centre.dtype)

    return on_the_host(search, jax.ShapeDtypeStruct((most, 2), term.share.dtype), leaves, centre, directions)
