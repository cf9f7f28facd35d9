"""What a loss's formula says of it: whether it is convex, whether it has kinks, and its degree."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ...core import frozen, is_traced
from ...reading.graph import Node
from ...reading.interpreter import interpret, known_traits
from ...reading.intervals import LINE, ONE, Interval, spanning
from ...reading.rules import NO, PERHAPS, YES, Traits, constant, hull, variable
from ..coupled import CoupledTerm
from ..term import DataTerm, RowTerm
from .copies import LONG, distinct
from .formula import formula_of, live_rows

_GUESSES = spanning(0.0, 1.0), spanning(0.0, 1e30), LINE  # For traced numbers, from the narrowest.

Known = dict[Node, Traits]
Ranges = dict[Node, Interval]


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


def read_loss(term: DataTerm) -> Reading:
    """All the rows at once, by the ranges of their data. If that fails, and they are few, each by itself."""
    if isinstance(term, CoupledTerm) and term.floor is not None:  # A built-in one, which is a loop.
        return Reading(True, NO)
    formula, leaves = formula_of(term, is_traced)
    traced = {node: leaf for node, leaf in zip(formula.inputs, leaves, strict=True) if is_traced(leaf)}
    f, eps = variable(LINE, -ONE | ONE if formula.f.shape else ONE), float(np.finfo(term.share.dtype).eps)

    def known(rows: np.ndarray, by_row: bool = False) -> Known:
        return {node: known_traits(own, by_row) for node, own in formula.values(leaves, rows).items()}

    def traits(known: Known, ranges: Ranges) -> Traits:
        given = known | {node: constant(own) for node, own in ranges.items()} | {formula.f: f}
        return interpret([formula.loss], given, eps)[0]

    blocks = list(map(known, formula.blocks(live := live_rows(term.share))))
    overall = {node: reduce(hull, (block[node] for block in blocks)) for node in formula.known}
    found, columns = traits(overall, dict.fromkeys(traced, LINE)), formula.columns(leaves)
    degree = float(np.max(found.degree))
    proved: Any = _is_convex(found)
    if not proved and traced:
        found, proved = _on_condition(partial(traits, overall), traced)
    elif not proved and columns and len(distinct(live[: 2 * LONG], columns)[0]) <= LONG:
        each = lambda rows: traits(known(rows, by_row=True), {})
        if _is_convex(each(live[:2])) and len(rows := distinct(live, columns)[0]) <= LONG:
            proved = _is_convex(found := each(rows))
    return Reading(proved, int(np.max(found.kinked)), degree)


def _is_convex(found: Traits) -> bool:
    return bool(np.all(found.convex))


def _on_condition(traits: Callable[[Ranges], Traits], traced: dict[Node, Any]) -> tuple[Traits, Any]:
    """A proof for the widest ranges that allow one, and whether the traced numbers lie within them."""
    ranges = dict.fromkeys(traced, _GUESSES[0])
    if not _is_convex(found := traits(ranges)):
        return found, False
    for node, wider in ((node, wider) for wider in _GUESSES[1:] for node in traced):
        if _is_convex(trial := traits(ranges | {node: wider})):
            found, ranges = trial, ranges | {node: wider}
    within = lambda leaf, own: jnp.all((leaf >= float(own.lo)) & (leaf <= float(own.hi)))
    checks = [within(frozen(traced[node]), own) for node, own in ranges.items() if own is not LINE]
    return found, jnp.all(jnp.array(checks))


def is_quadratic(loss: DataTerm) -> bool:
    """Whether closed forms hold for it."""
    return all(isinstance(term, RowTerm) and read_loss(term).degree == 2 for term in loss.terms)
