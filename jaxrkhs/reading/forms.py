"""What the graph of a kernel shows: its sums over the features, and its symmetries. Unknown counts as no."""

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..core import PyTree
from .graph import Graph, Node, cone
from .pairs import (
    COMPARISONS,
    CONTINUOUS,
    SELECTIONS,
    PairBuilder,
    is_fixed,
    is_inner,
    is_pair,
    is_real,
    number,
    region,
    scaled,
)

# How each reduction combines two terms, and the term that changes nothing. A maximum is left out, since taken
# two at a time it would share its derivative otherwise among ties.
REDUCTIONS: dict[str, tuple[Any, Any]] = {
    "reduce_sum": (jnp.add, 0),
    "dot_general": (jnp.add, 0),
    "reduce_prod": (jnp.multiply, 1),
    "reduce_and": (jnp.logical_and, True),
    "reduce_or": (jnp.logical_or, False),
}
_LINEAR = {
    *SELECTIONS,
    "concatenate",
    "transpose",
    "broadcast_in_dim",
    "rev",
    "add",
    "sub",
    "neg",
    "reduce_sum",
}
_MOST_KEPT = 1024  # The numbers that may be kept for a point, beyond a few times its own.


class Fold(NamedTuple):
    """A reduction over the features, of a term that reads one entry from each of some arrays."""

    node: Node
    term: Node
    rows: list[Node]  # Those that depend on x,
    columns: list[Node]  # on z,
    shared: list[Node]  # and on neither.
    difference: Node | None  # Set for a distance, Σ c · difference².
    is_product: bool  # Whether it is Σ c · rows[0] · columns[0].

    @property
    def size(self) -> int:
        return math.prod(self.term.shape)


class Form(NamedTuple):
    graph: Graph
    twins: dict[Node, Node]
    kept: list[Node]  # The functions of x alone that operations on the pair read; or whose twins they read.
    folds: list[Fold]
    # For each distance that no jump follows: the functions of it alone that k is a polynomial in, if known.
    profiles: dict[Node, list[Node] | None]
    width: int
    symmetric: bool
    stationary: bool


def read_form(fn: Callable[..., Any], parameters: PyTree, point: PyTree) -> Form | None:
    """Of fn(parameters, x, z), from shapes. None if the graph tells nothing of use."""
    builder = PairBuilder()
    graph = builder.graph(fn, parameters, point, point)
    (output,) = graph.outputs
    pairs = list(filter(is_pair, cone([output])))
    folds = list(filter(None, (_fold(builder, node) for node in pairs)))
    if any(
        node.op in ("add", "sub") and not node.shape and any(map(_is_side, node.operands)) for node in pairs
    ):
        # A sum of products may be meant to cancel such a term exactly at x = z, unlike a matrix product.
        folds = [fold for fold in folds if not (fold.is_product and fold.node.op == "reduce_sum")]
    rest = list(filter(is_pair, cone([output], {fold.node for fold in folds})))
    sides = (own for node in pairs for own in node.operands if _is_side(own))
    kept = list(dict.fromkeys(own if 1 in own.reads else builder.twins[own] for own in sides))

    size = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(point))
    narrow = all(math.prod(own.shape) == 1 for node in rest for own in (node, *node.operands))
    useful = pairs and (
        folds or narrow or any(n.op in ("root", "reduce_sum") and not n.source for n in pairs)
    )
    numbers = sum(math.prod(own.shape) if isinstance(own.dtype, np.dtype) else math.inf for own in kept)
    if builder.has_effects or not useful or numbers > 4 * size + _MOST_KEPT:
        return None
    profiles = {f.node: _profiles(output, f.node) for f in folds if f.difference and not _jumps(rest, f.node)}
    # The gradient of another fold keeps more than its terms, such as their signs.
    width = 1 if all(fold.difference or fold.is_product for fold in folds) else 2
    width = width if narrow else max(size, width)
    symmetries = _is_symmetric(builder, pairs), _is_stationary(builder, graph)
    return Form(graph, builder.twins, kept, folds, profiles, width, *symmetries)


def _fold(builder: PairBuilder, node: Node) -> Fold | None:
    if node.op not in REDUCTIONS or math.prod(node.shape) != 1:
        return None
    if not (is_real(node) or (node.dtype == bool and node.op in ("reduce_and", "reduce_or"))):
        return None
    if node.op == "dot_general" and not is_inner(node.op, node.operands, node):
        return None
    term = builder.make("mul", *node.operands) if node.op == "dot_general" else node.operands[0]
    inside, edge = region(term)
    if any(map(is_pair, edge)) or not math.prod(term.shape):
        return None
    rows, columns = ([own for own in edge if side in own.reads] for side in (1, 2))
    plain = REDUCTIONS[node.op][0] is jnp.add and len(rows) == len(columns) == 1
    difference = next(filter(builder.is_difference, inside), None)
    # Once the difference is given, the term must need neither point.
    alone = plain and difference and not {*rows, *columns} & set(cone([term], [difference]))
    difference = difference if difference and alone and _degree(inside, difference) == 2 else None
    is_product = plain and _degree(inside, rows[0]) == _degree(inside, columns[0]) == 1
    return Fold(node, term, rows, columns, list(filter(is_fixed, edge)), difference, is_product)


def _degree(nodes: list[Node], base: Node) -> float:
    """p if the last of the nodes is c · base ** p, where c does not read the base; otherwise nan."""
    degrees = {base: 1.0}
    for node in (own for own in nodes if own is not base):
        first, *others = own = [degrees.get(operand, 0) for operand in node.operands]
        if node.op in ("mul", "neg") or (node.op == "div" and others == [0]) or not any(own):
            degrees[node] = sum(own)
        elif node.op in ("add", "sub") and others == [first]:
            degrees[node] = first
        else:
            degrees[node] = 2 * first if node.op == "square" else math.nan
    return degrees[nodes[-1]]


def _jumps(nodes: list[Node], distance: Node) -> bool:
    """Whether k may jump as the distance moves, other than at 0. Rounding could then flip it."""
    after, multiples = {distance}, {distance}
    for node in nodes:
        if after.isdisjoint(node.operands):
            continue
        after.add(node)
        if node.op == "root" or scaled(node):
            multiples |= {node} if (scaled(node) or node.operands)[0] in multiples else set()
        at_zero = node.op in COMPARISONS and all(
            own in multiples or number(own) == 0 for own in node.operands
        )
        if not (node.op in CONTINUOUS | SELECTIONS | {"select_n", "broadcast_in_dim"} or at_zero):
            return True
    return False


def _profiles(output: Node, distance: Node) -> list[Node] | None:
    after, others = {distance}, set[Node]()
    for node in cone([output], [distance]):
        after |= set() if after.isdisjoint(node.operands) else {node}
        others |= {node} if _is_point(node) or not others.isdisjoint(node.operands) else set()
    mixed = after & others
    if not all(node.op in {"add", "sub", "mul", *SELECTIONS} or scaled(node) for node in mixed):
        return None
    found = ({own for node in mixed for own in node.operands} | {output}) & after - mixed
    return sorted(found, key=lambda node: node.number)


def _is_side(node: Node) -> bool:
    return not (is_pair(node) or is_fixed(node))


def _is_point(node: Node) -> bool:
    return node.op == "input" and not is_fixed(node)


def _is_symmetric(builder: PairBuilder, pairs: list[Node]) -> bool:
    """By the sign that each node takes when x and z are swapped: 1, −1, or 0 if unknown."""
    signs: dict[Node, int] = {}
    for node in pairs:
        own = [signs.get(operand, int(is_fixed(operand))) for operand in node.operands]
        commutes = node.op in ("add", "mul", "min", "max", "eq", "ne", "and", "or") or is_inner(
            node.op, node.operands, node
        )
        if builder.are_twins(node.operands) and (commutes or builder.is_difference(node)):
            signs[node] = 1 if commutes else -1
        elif not is_real(node):
            signs[node] = int(min(own) == 1)
        elif node.op in ("abs", "square", "cos", "cosh", "integer_pow"):
            signs[node] = own[0] ** abs(node.params.get("y", 2))
        elif node.op in ("mul", "div", "dot_general", "neg", "sin", "tanh", "reduce_sum"):
            signs[node] = math.prod(own)
        else:
            signs[node] = int(min(own) == 1)
    return signs[pairs[-1]] == 1


def _is_stationary(builder: PairBuilder, graph: Graph) -> bool:
    """Whether k is continuous, and reads the points only through differences of affine maps of them."""
    points = list(filter(_is_point, graph.inputs))
    affine, differences = set(points), set[Node]()
    for node in cone(graph.outputs):
        moving = [own for own in node.operands if not is_fixed(own)]
        if moving and affine.issuperset(moving):
            if builder.is_difference(node):
                differences.add(node)
            elif not is_pair(node) and _is_linear(node, moving):
                affine.add(node)
    smooth = CONTINUOUS | _LINEAR | set(REDUCTIONS)
    rest = (node for node in cone(graph.outputs, differences) if not is_fixed(node))
    return all(map(is_real, points)) and all(node.op in smooth for node in rest)


def _is_linear(node: Node, moving: Collection[Node]) -> bool:
    """In those of its operands, but for a constant."""
    if node.op in ("div", "gather", "dynamic_slice"):
        return all(map(is_fixed, node.operands[1:]))
    return node.op in _LINEAR or (node.op in ("mul", "dot_general") and len(moving) == 1)
