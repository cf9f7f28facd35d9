"""What a loss's own program says of it: whether it is convex, whether it has kinks, and where to look if not."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...core import PyTree, by_row, frozen, is_traced
from ...reading.formula import Formula
from ...reading.graph import Node, by_shapes, cone
from ...reading.interpreter import frontier, interpret, known_traits
from ...reading.intervals import LINE, ONE, Interval, spanning
from ...reading.places import find_places, is_curved, on_the_host
from ...reading.rules import NO, PERHAPS, YES, Traits, constant, variable
from ...reading.values import Values, evaluate, to_host
from ..coupled import CoupledTerm
from ..term import DataTerm, RowTerm
from .copies import LONG, distinct

_GUESSES = spanning(0.0, 1.0), spanning(0.0, 1e30), LINE  # For traced numbers, from the narrowest.
_ROWS = 32  # Whose places are sought, besides those with extreme data.
_PLACES, _OUTPUTS = 256, 4
_WORK = 2**16  # A coupled loss's size, in elements, times the number of its nodes whose places are sought.


class Reading(NamedTuple):
    proved: Any = False  # To be convex. It is traced if that hangs on the signs of traced numbers.
    kinked: int = PERHAPS
    degree: float = np.inf  # As a polynomial in f.

    @property
    def has_kinks(self) -> bool:
        return self.proved is not False and self.kinked == YES

    def of_a_part(self) -> "Reading | None":
        """For one output. Without a proof, it must be read by itself; and the kinks may be another's."""
        return None if self.proved is False else self._replace(kinked=min(self.kinked, PERHAPS))


class _Read(NamedTuple):
    inputs: list[Node]  # One for each of the term's leaves.
    f: Node
    loss: Node
    known: list[Node]


def _unit(term: DataTerm) -> tuple[PyTree, PyTree]:
    """What all the rows share, and what has an entry for each."""
    if isinstance(term, RowTerm):
        return (term.derivatives, term.parameters), (term.y, term.context)
    assert isinstance(term, CoupledTerm)
    return term, None


@functools.cache
def _reader(traced: tuple[bool, ...]) -> Callable[..., _Read]:
    @by_shapes
    def read(shared: PyTree, row: PyTree, f: Any) -> _Read:
        leaves, structure = jax.tree.flatten((shared, row))

        def value(known: list[Any], unknown: list[Any], f: Any) -> Any:
            kinds = iter(known), iter(unknown)
            shared, row = jax.tree.unflatten(structure, [next(kinds[own]) for own in traced])
            return shared.value(f) if row is None else shared[0](shared[1], row, f)[0]

        order, formula = np.argsort(traced, stable=True), Formula()
        kinds = [[leaf for leaf, own in zip(leaves, traced, strict=True) if own == kind] for kind in (0, 1)]
        (*inputs, variable), (output,) = formula.graph(value, *kinds, f)
        output = formula.without_shifts(output)
        return _Read([inputs[i] for i in np.argsort(order)], variable, output, frontier([output]))

    return read


def _read(term: DataTerm, traced: Callable[[Any], bool] = is_traced) -> tuple[_Read, list[Any], int]:
    """The formula; its leaves; and the number of those that the rows share."""
    shared, rows = _unit(term)
    leaves, dtype = jax.tree.leaves((shared, rows)), term.share.dtype
    row = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), rows)
    f = jax.ShapeDtypeStruct(term.shape if rows is None else term.shape[1:], dtype)
    return _reader(tuple(map(traced, leaves)))(shared, row, f), leaves, len(jax.tree.leaves(shared))


def _known(read: _Read, leaves: list[Any], shared: int, share: Any, exact: bool = True) -> tuple[Values, Any]:
    """The values that the formula reads, on the rows that count; and those rows."""
    live = np.arange(len(share)) if is_traced(share) else np.flatnonzero(np.asarray(share))
    pairs = [
        (i, node, leaf)
        for i, (node, leaf) in enumerate(zip(read.inputs, leaves, strict=True))
        if not is_traced(leaf)
    ]
    given = {node: to_host(leaf)[None if i < shared else live] for i, node, leaf in pairs}
    values = evaluate(cone(read.known, given), given, exact)
    return {node: values[node] for node in read.known}, live


def _on(values: Values, rows: Any) -> Values:
    return {node: own[rows] if len(own) > 1 else own for node, own in values.items()}


def read_loss(term: DataTerm) -> Reading:
    if isinstance(term, CoupledTerm) and term.floor is not None:
        return Reading(True, NO)
    read, leaves, shared = _read(term)
    values, live = _known(read, leaves, shared, term.share)
    traced = {node: leaf for node, leaf in zip(read.inputs, leaves, strict=True) if is_traced(leaf)}
    f = variable(LINE, -ONE | ONE if read.f.shape else ONE)

    def traits(values: Values, ranges: dict[Node, Interval], by_row: bool = False) -> Traits:
        given = {node: known_traits(own, by_row) for node, own in values.items()}
        given |= {node: constant(own) for node, own in ranges.items()} | {read.f: f}
        return interpret([read.loss], given, float(np.finfo(term.share.dtype).eps))[0]

    is_proved = lambda found: bool(np.all(found.convex))
    ranges, holds = dict.fromkeys(traced, LINE), True
    found = traits(values, ranges)
    degree, columns = float(np.max(found.degree)), [own for own in values.values() if len(own) > 1]
    if not is_proved(found) and traced:
        ranges = dict.fromkeys(traced, _GUESSES[0])
        if is_proved(found := traits(values, ranges)):
            for node, wider in ((node, wider) for wider in _GUESSES[1:] for node in traced):
                if is_proved(trial := traits(values, ranges | {node: wider})):
                    found, ranges = trial, ranges | {node: wider}
            within = lambda leaf, own: jnp.all((leaf >= own.lo) & (leaf <= float(own.hi)))
            holds = jnp.all(
                jnp.array(
                    [within(frozen(traced[node]), own) for node, own in ranges.items() if own is not LINE]
                )
            )
    elif not is_proved(found) and columns and is_proved(traits(_on(values, slice(2)), ranges, True)):
        if len(rows := distinct(np.arange(len(live)), columns)[0]) <= LONG:
            found = traits(_on(values, rows), ranges, True)
    return Reading(is_proved(found) and holds, int(np.max(found.kinked)), degree)


def _sought(term: DataTerm, search: Callable[..., PyTree], shapes: PyTree, *args: Any) -> PyTree:
    """search(formula, known values, rows, *args), on the host."""
    read, leaves, shared = _read(term, lambda _: False)
    exact = not is_traced(term, args)
    run = lambda leaves, share, *args: search(read, *_known(read, leaves, shared, share, exact), *args)
    return on_the_host(run, shapes, leaves, term.share, *args)


def row_places(term: RowTerm) -> tuple[Any, Any]:
    """Rows, and a place for each, in batches of the term's own size."""
    (n, *outputs), dtype, rng = term.shape, term.share.dtype, np.random.default_rng(0)

    def search(read: _Read, values: Values, live: np.ndarray) -> PyTree:
        columns = [own.reshape(len(own), -1)[:, 0] for own in values.values() if len(own) > 1]
        ends = [pick(own) for own in columns for pick in (np.argmin, np.argmax)]
        rows = np.unique([*ends, *rng.choice(len(live), _ROWS if columns else 1)]) if live.size else live
        points, curved = np.zeros((len(rows), *outputs)), list(filter(is_curved, cone([read.loss])))
        # Each output in turn moves to its own places, so a feature that needs several to move is found too.
        for axis in np.eye(*outputs)[:_OUTPUTS] if outputs else np.ones(1):
            at = lambda line, t: points[line] + np.multiply.outer(t, axis)  # noqa: B023
            line, t = find_places(
                curved, lambda line, t: _on(values, rows[line]) | {read.f: at(line, t)}, len(rows)
            )  # noqa: B023
            rows, points = np.append(rows, rows[line]), np.concatenate([points, at(line, t)])
            kept = rng.permutation(len(rows))[: _PLACES // 4 if outputs and not axis[:_OUTPUTS][-1] else None]
            rows, points = rows[kept], points[kept]
        chosen = np.resize(np.arange(len(rows)), (-(-len(rows) // n), n))
        return live[rows][chosen].astype(np.int32), points[chosen].astype(dtype)

    batches = -(-_PLACES // n)
    like = jax.ShapeDtypeStruct((batches, n), np.int32), jax.ShapeDtypeStruct((batches, *term.shape), dtype)
    return _sought(term, search, like)


def line_places(term: CoupledTerm, centre: Any, directions: Any, most: int) -> Any:
    """`most` pairs of a direction's number and a distance along it. NaN fills those that are not needed."""

    def search(read: _Read, values: Values, _: Any, centre: np.ndarray, directions: np.ndarray) -> Any:
        nodes, sizes = cone([read.loss], values), lambda nodes: sum(math.prod(own.shape) for own in nodes)
        # Those that sum over the rows come first, since the other probes are blind to them.
        curved = sorted(filter(is_curved, nodes), key=lambda node: sizes(node.operands))
        along = lambda line, t: values | {read.f: centre + by_row(t, directions) * directions[line]}
        found = np.full((most, 2), np.nan, centre.dtype)
        for node in curved[: _WORK // sizes(nodes)]:
            new = np.transpose(find_places([node], along, len(directions), most=2))[
                :: 1 + 2 * (sizes(node.operands) > 8)
            ]
            free = np.flatnonzero(np.isnan(found[:, 0]))[: len(new)]
            found[free] = new[: len(free)]
        return found

    return _sought(term, search, jax.ShapeDtypeStruct((most, 2), term.share.dtype), centre, directions)


def is_quadratic(loss: DataTerm) -> bool:
    """Whether closed forms hold for it."""
    return all(isinstance(term, RowTerm) and read_loss(term).degree == 2 for term in loss.terms)
