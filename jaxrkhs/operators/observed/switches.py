"""Where a user's map or kernel changes its formula, within the range of some points."""

from typing import Any

import jax
import numpy as np

from ...core import PyTree, is_traced, row_spec, to_device, working_dtype
from ...kernels import Kernel
from ...kernels.transforms import After
from ...reading.formula import Formula, number
from ...reading.graph import Graph, Node, by_shapes
from ...reading.places import find_places, is_switch, on_the_host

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
    """Points on both sides of such places, along the axes. If traced, they are NaN where there are none."""
    if not _holds_code(kernel) or not (found := _switches(kernel, row_spec(X)))[1]:
        return None
    (graph, nodes), (leaves, structure) = found, jax.tree.flatten(X)
    shapes = [jax.ShapeDtypeStruct((2 * _PLACES, *leaf.shape[1:]), leaf.dtype) for leaf in leaves]
    eps, ends = np.finfo(working_dtype()).eps, np.cumsum([own.size // own.shape[0] for own in shapes])
    joined = lambda leaves: np.hstack([leaf.reshape(len(leaf), -1) for leaf in leaves]).astype(float)

    def split(table: np.ndarray) -> list[np.ndarray]:
        parts = zip(np.split(table, ends[:-1], 1), shapes, strict=True)
        return [own.reshape(-1, *like.shape[1:]) for own, like in parts]

    def search(parameters: list[Any], X: list[Any], axes: list[Any]) -> list[Any]:
        table, V = joined(X), np.tile(joined(axes), (_LINES, 1))
        through = np.repeat(table[np.linspace(0, len(table) - 1, _LINES).astype(int)], len(axes[0]), 0)
        at = lambda line, t: np.where(V[line], table.min(0) + t[:, None] * np.ptp(table, 0), through[line])
        given = lambda line, t: [*(own[None] for own in parameters), *split(at(line, t))]
        along = lambda line, t: dict(zip(graph.inputs, given(line, t), strict=True))
        line, t = find_places(nodes, along, len(V), _GRID, peaks=False)
        if not line.size:
            return split(np.full((2 * _PLACES, V.shape[1]), np.nan))
        few = np.random.default_rng(0).permutation(len(line))[np.arange(_PLACES) % len(line)]
        places, aside = at(line[few], t[few]), 4 * eps * np.abs(table).max(0) * V[line[few]]
        return split(np.vstack([places - aside, places + aside]))

    places = on_the_host(search, shapes, *map(jax.tree.leaves, (kernel, X, axes)))
    if not is_traced(places) and np.isnan(places[0]).all():
        return None
    return jax.tree.unflatten(structure, list(map(to_device, places)))
