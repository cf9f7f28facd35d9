"""Where to sample a loss that has no proof: at the places that its formula points to."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from ...core import PyTree, by_row, is_traced
from ...reading.graph import cone
from ...reading.places import find_places, is_curved, on_the_host
from ...reading.values import Values
from ..coupled import CoupledTerm
from ..term import DataTerm, RowTerm
from .formula import LossFormula, formula_of, on_rows

_ROWS = 32  # Whose places are sought, besides those with extreme data.
_PLACES, _OUTPUTS = 256, 4
_WORK = 2**16  # A coupled loss's size, in elements, times the number of its nodes whose places are sought.


def _sought(term: DataTerm, search: Callable[..., PyTree], shapes: PyTree, *args: Any) -> PyTree:
    """search(formula, its known values, their rows, *args), on the host."""
    (formula, leaves), exact = formula_of(term, lambda _: False), not is_traced(term, args)
    run = lambda leaves, share, *args: search(formula, *formula.values(leaves, share, exact), *args)
    return on_the_host(run, shapes, leaves, term.share, *args)


def row_places(term: RowTerm) -> tuple[Any, Any]:
    """Rows, and a place for each, in batches of the term's own size."""
    n, dtype, batches = term.shape[0], term.share.dtype, -(-_PLACES // term.shape[0])
    axes: Any = np.eye(term.shape[1])[:_OUTPUTS] if term.shape[1:] else np.ones(1)

    def search(formula: LossFormula, values: Values, live: np.ndarray) -> PyTree:
        rng, curved = np.random.default_rng(0), list(filter(is_curved, cone([formula.loss])))
        columns = [own.reshape(len(own), -1)[:, 0] for own in values.values() if len(own) > 1]
        ends = [pick(own) for own in columns for pick in (np.argmin, np.argmax)]
        rows = np.unique([*ends, *rng.choice(len(live), _ROWS if columns else 1)]) if live.size else live
        points = np.zeros((len(rows), *term.shape[1:]))

        def along(axis: Any, line: np.ndarray, t: np.ndarray) -> Values:
            return on_rows(values, rows[line]) | {formula.f: points[line] + np.multiply.outer(t, axis)}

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
        return live[rows][chosen].astype(np.int32), points[chosen].astype(dtype)

    like = jax.ShapeDtypeStruct((batches, n), np.int32), jax.ShapeDtypeStruct((batches, *term.shape), dtype)
    return _sought(term, search, like)


def line_places(term: CoupledTerm, centre: Any, directions: Any, most: int) -> Any:
    """`most` pairs of a direction's number and a distance along it. NaN fills those that are not needed."""

    def search(
        formula: LossFormula, values: Values, _: Any, centre: np.ndarray, directions: np.ndarray
    ) -> Any:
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

    return _sought(term, search, jax.ShapeDtypeStruct((most, 2), term.share.dtype), centre, directions)
