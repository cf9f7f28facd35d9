"""A data term as a formula in f: that of one row, or of them all if it couples them."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from ...core import PyTree, is_traced, take_rows
from ...reading.formula import Formula, is_known
from ...reading.graph import Node, by_shapes, cone
from ...reading.interpreter import frontier
from ...reading.values import Values, evaluate, to_host
from ..term import DataTerm, RowTerm

_BLOCK = 2**22  # Numbers.


class LossFormula(NamedTuple):
    inputs: list[Node]  # One for each of the term's leaves.
    shared: int  # The number of those, at the front, that have no entry for each row.
    f: Node
    loss: Node
    known: list[Node]  # What the rest reads of the concrete leaves.

    def values(self, leaves: list[Any], rows: Any) -> Values:
        """Of the known nodes, on those rows."""
        given = {
            node: to_host(leaf)[None] if i < self.shared else take_rows(to_host(leaf), rows)
            for i, (node, leaf) in enumerate(zip(self.inputs, leaves, strict=True))
            if is_known(node)
        }
        found = evaluate(cone(self.known, given), given, exact=True)
        return {node: found[node] for node in self.known}

    def blocks(self, rows: np.ndarray) -> list[np.ndarray]:
        """Of few enough rows that their known values take little memory."""
        if self.shared == len(self.inputs):
            return [rows[:1]]
        size = max(_BLOCK // sum(math.prod(node.shape) for node in cone([self.f, *self.known])), 1)
        return np.split(rows, range(size, len(rows), size))

    def columns(self, leaves: list[Any]) -> list[Any]:
        """The known numbers that differ by row."""
        pairs = list(zip(self.inputs, leaves, strict=True))[self.shared :]
        return [
            to_host(leaf)
            for node, leaf in pairs
            if is_known(node) and isinstance(node.dtype, np.dtype) and leaf.size
        ]


def live_rows(share: Any) -> np.ndarray:
    return np.arange(len(share)) if is_traced(share) else np.flatnonzero(np.asarray(share))


def formula_of(term: DataTerm, is_unknown: Callable[[Any], bool]) -> tuple[LossFormula, list[Any]]:
    """And the leaves that are its inputs."""
    by_rows = isinstance(term, RowTerm)
    shared, rows = (
        ((term.derivatives, term.parameters), (term.y, term.context))
        if isinstance(term, RowTerm)
        else (term, None)
    )
    leaves = jax.tree.leaves((shared, rows))
    row = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), rows)
    f = jax.ShapeDtypeStruct(term.shape[by_rows:], term.share.dtype)
    return _builder(tuple(map(is_unknown, leaves)))(shared, row, f), leaves


@functools.lru_cache(64)
def _builder(unknown: tuple[bool, ...]) -> Callable[..., LossFormula]:
    @by_shapes
    def build(shared: PyTree, row: PyTree, f: Any) -> LossFormula:
        leaves, structure = jax.tree.flatten((shared, row))

        def value(known: list[Any], traced: list[Any], f: Any) -> Any:
            kinds = iter(known), iter(traced)
            shared, row = jax.tree.unflatten(structure, [next(kinds[own]) for own in unknown])
            return shared.value(f) if row is None else shared[0](shared[1], row, f)[0]

        order, formula = np.argsort(unknown, stable=True), Formula()
        kinds = [[leaf for leaf, own in zip(leaves, unknown, strict=True) if own == kind] for kind in (0, 1)]
        (*inputs, variable), (output,) = formula.graph(value, *kinds, f)
        output, inputs = formula.without_shifts(output), [inputs[i] for i in np.argsort(order)]
        return LossFormula(inputs, len(jax.tree.leaves(shared)), variable, output, frontier([output]))

    return build
