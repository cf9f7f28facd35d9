"""Where a user's map or kernel changes its formula, between some points."""

from typing import Any

import jax
import numpy as np

from ...core import PyTree, fetch, frozen, namespace, row_spec, take_rows, to_device, working_dtype
from ...kernels import Kernel
from ...kernels.transforms import After
from ...reading.formula import Formula, number
from ...reading.graph import Graph, Node, by_shapes
from ...reading.places import find_places, is_switch
from ...reading.values import to_host

_PLACES = 32
_COLUMNS, _PAIRS = 64, 16
_GRID = np.append(0, np.linspace(0, 1, 128))


def _holds_code(kernel: Kernel) -> bool:
    return isinstance(kernel, After) or not kernel._proven() or any(map(_holds_code, kernel._parts()))


@by_shapes
def _switches(kernel: Kernel, x: PyTree) -> tuple[Graph, list[Node]]:
    """In k(x, x), where all that depends on x − z alone is constant."""
    graph = (formula := Formula()).graph(lambda kernel, _, x: kernel.evaluate(x, x), kernel, None, x)
    found = (node for node in formula.nodes.values() if is_switch(node, odd_powers=False))
    return graph, [node for node in found if not _is_guarded(node)]


def _is_guarded(node: Node) -> bool:
    """As sin(x)/x is at 0. Beside such a point, autodiff gives only noise."""
    quotient = node.op == "pow" and number(node.operands[1]) == -1
    return node.op == "eq" or (quotient and node.operands[0].op == "select_n")


def switching_points(kernel: Kernel, X: PyTree) -> PyTree | None:
    """Points on both sides of such places. They are sought between columns' extremes, and other pairs."""
    if not _holds_code(kernel) or not (found := _switches(kernel, row_spec(X)))[1]:
        return None
    (graph, nodes), (xp, leaves), rng = found, fetch(jax.tree.leaves(frozen(X))), np.random.default_rng(0)
    parameters = [to_host(own)[None] for own in jax.tree.leaves(frozen(kernel))]
    table = xp.hstack([leaf.reshape(len(leaf), -1) for leaf in leaves]).astype(float)
    first, last = (
        table[xp.append(end(table[:, :_COLUMNS], 0), rng.choice(len(table), _PAIRS))]
        for end in (xp.argmin, xp.argmax)
    )

    def split(table: Any) -> list[Any]:
        parts = namespace(table).split(table, np.cumsum([leaf.size // len(leaf) for leaf in leaves])[:-1], 1)
        return [own.reshape(-1, *like.shape[1:]) for own, like in zip(parts, leaves, strict=True)]

    at = lambda line, t: take_rows(first, line) + t[:, None] * take_rows(last - first, line)
    along = lambda line, t: dict(zip(graph.inputs, [*parameters, *split(at(line, t))], strict=True))
    line, t = find_places(nodes, along, len(first), _GRID, peaks=False, size=8 * _PLACES)
    if not line.size:
        return None
    line, t = take_rows((line, t), np.resize(rng.permutation(len(line)), _PLACES))
    places, aside = at(line, t), 4 * np.finfo(working_dtype()).eps * abs(table).max(0)[None]
    aside = aside * namespace(line, table).sign(take_rows(last - first, line))
    both = split(namespace(places).vstack([places - aside, places + aside]))
    return jax.tree.unflatten(
        jax.tree.structure(X), list(map(to_device, both, (own.dtype for own in leaves)))
    )
