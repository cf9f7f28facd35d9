"""Where a user's map or kernel changes its formula, within the range of some points."""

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
_LINES = 4  # In each direction.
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


def switching_points(kernel: Kernel, X: PyTree, axes: PyTree) -> PyTree | None:
    """Points on both sides of such places, along the axes."""
    if not _holds_code(kernel) or not (found := _switches(kernel, row_spec(X)))[1]:
        return None
    (graph, nodes), (leaves, structure) = found, jax.tree.flatten(X)
    ends = np.cumsum([leaf.size // len(leaf) for leaf in leaves])

    def joined(tree: PyTree) -> Any:
        xp, own = fetch(jax.tree.leaves(frozen(tree)))
        return xp.hstack([leaf.reshape(len(leaf), -1) for leaf in own]).astype(float)

    def split(table: Any) -> list[Any]:
        parts = zip(namespace(table).split(table, ends[:-1], 1), leaves, strict=True)
        return [own.reshape(-1, *like.shape[1:]) for own, like in parts]

    parameters, table, V = (
        [to_host(own)[None] for own in jax.tree.leaves(frozen(kernel))],
        joined(X),
        joined(axes),
    )
    through = table[np.linspace(0, len(table) - 1, _LINES).astype(int).repeat(len(V))]
    V, low, high = V[np.tile(np.arange(len(V)), _LINES)], table.min(0)[None], table.max(0)[None]

    def at(line: Any, t: Any) -> Any:
        moving, start = take_rows((V, through), line)
        return namespace(t, V, table).where(moving != 0, low + t[:, None] * (high - low), start)

    along = lambda line, t: dict(zip(graph.inputs, [*parameters, *split(at(line, t))], strict=True))
    line, t = find_places(nodes, along, len(V), _GRID, peaks=False, size=_PLACES)
    if not line.size:
        return None
    line, t = take_rows((line, t), np.resize(np.random.default_rng(0).permutation(len(line)), _PLACES))
    places, aside = (
        at(line, t),
        4 * np.finfo(working_dtype()).eps * abs(table).max(0)[None] * take_rows(V, line),
    )
    both = split(namespace(places, aside).vstack([places - aside, places + aside]))
    return jax.tree.unflatten(
        structure, [to_device(own, like.dtype) for own, like in zip(both, leaves, strict=True)]
    )
