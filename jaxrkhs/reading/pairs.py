"""The graph of k(parameters, x, z), in which each node has a twin with x and z swapped.

It is put in a normal form, so that the many spellings of a squared distance become one. A rule changes at
most the rounding, or makes a derivative finite at x = z. An operation that has no rule stays as it is.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ..core.jaxprs import Traced
from .graph import Builder, Node

POINTS = frozenset([1, 2])  # The positions of x and z.

# Operations on each entry by itself: those that are continuous, and all of them.
CONTINUOUS = {"add", "sub", "mul", "div", "neg", "abs", "min", "max", "square", "integer_pow", "pow", "root"}
CONTINUOUS |= {"sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log1p", "logistic", "erf", "erfc"}
CONTINUOUS |= {"sin", "cos", "tanh", "sinh", "cosh", "asin", "acos", "atan", "asinh"}
COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
ENTRYWISE = CONTINUOUS | COMPARISONS | {"select_n", "convert_element_type", "sign", "and", "or", "not"}
SELECTIONS = {"slice", "squeeze", "reshape"}
_MOST_COPIED = 16  # Operations, for each selection. Without a limit, a recurrence would double at each step.


def is_pair(node: Node) -> bool:
    return node.reads >= POINTS


def is_fixed(node: Node) -> bool:
    """Whether it reads neither point."""
    return not node.reads & POINTS


def is_real(node: Node) -> bool:
    return node.dtype in (np.float32, np.float64)


def number(node: Node) -> float | None:
    """The real number that the node is in each entry, if that is written in the program."""
    real = is_real(node)
    while node.op in ("convert_element_type", "broadcast_in_dim") and is_real(node):
        node = node.operands[0]
    return (
        float(np.asarray(node.params["value"]).real)
        if real and node.op == "constant" and not node.shape
        else None
    )


def is_inner(op: str, operands: Sequence[Node], like: Any) -> bool:
    """Whether it is the inner product of two vectors."""
    vectors = all(len(own.shape) == 1 and own.dtype == like.dtype for own in operands)
    return op == "dot_general" and vectors and not like.shape


def scaled(node: Node) -> tuple[Node, Node] | None:
    """(u, p), if the node is u · p or u / p for a fixed p."""
    if node.op not in ("mul", "div") or not is_real(node):
        return None
    u, p = node.operands[:: -1 if node.op == "mul" and is_fixed(node.operands[0]) else 1]
    return (u, p) if is_fixed(p) and u.dtype == p.dtype == node.dtype else None


def region(term: Node) -> tuple[list[Node], list[Node]]:
    """The entrywise operations on both points that end in the term; and the other nodes that they read."""
    inside, edge = set[Node](), {term}
    while new := {node for node in edge if is_pair(node) and node.op in ENTRYWISE}:
        inside |= new
        edge = edge.union(*(node.operands for node in new)) - inside
    return sorted(inside, key=lambda node: node.number), sorted(edge, key=lambda node: node.number)


class PairBuilder(Builder):
    def __init__(self) -> None:
        super().__init__()
        self.twins: dict[Node, Node] = {}
        self.vanishing: set[Node] = set()  # Those that are 0 at x = z, whatever the parameters.
        self.has_effects = False

    def step(self, jaxpr: Traced, equation: Any, operands: list[Node]) -> list[Node]:
        self.has_effects |= bool(equation.effects)
        return super().step(jaxpr, equation, operands)

    def add(self, op: str, operands: Sequence[Node], like: Any, source: Any = None, /, **params: Any) -> Node:
        if op == "convert_element_type" and like.dtype == operands[0].dtype:
            return operands[0]
        if frozenset().union(*(own.reads for own in operands)) >= POINTS:
            real = is_real(like) and all(own.dtype == like.dtype for own in operands)
            if real and (normal := self._normal(op, operands, like, source, params)):
                return normal
        node = super().add(op, operands, like, source, **params)
        if is_fixed(node):
            self.twins[node] = node
        elif node not in self.twins:
            params |= {"argument": 3 - params["argument"]} if op == "input" else {}
            twin = super().add(op, [self.twins[own] for own in operands], like, source, **params)
            self.twins |= {node: twin, twin: node}
            self.vanishing |= {node, twin} if self._vanishes(node) else set()
        return node

    def make(self, op: str, *operands: Node) -> Node:
        """An entrywise operation that was not traced."""
        shape = np.broadcast_shapes(*(own.shape for own in operands))
        return self.add(op, operands, jax.ShapeDtypeStruct(shape, operands[0].dtype))

    def are_twins(self, operands: Sequence[Node]) -> bool:
        return len(operands) == 2 and self.twins[operands[0]] is operands[1]

    def is_difference(self, node: Node) -> bool:
        """Whether it is φ(x) − φ(z), or the reverse."""
        real = node.op == "sub" and is_real(node)
        return real and self.are_twins(node.operands) and not is_pair(node.operands[0])

    def _vanishes(self, node: Node) -> bool:
        zero = [own in self.vanishing or number(own) == 0 for own in node.operands]
        if node.op in ("mul", "dot_general"):
            return any(zero)
        if node.op in ("div", "root") or (node.op == "integer_pow" and node.params["y"] > 0):
            return zero[0]
        keeping = {"add", "sub", "neg", "abs", "max", "square", "sin", "reduce_sum", "broadcast_in_dim"}
        return self.is_difference(node) or (node.op in keeping | SELECTIONS and all(zero))

    def _normal(self, op: str, operands: Sequence[Node], like: Any, source: Any, params: Any) -> Node | None:
        first, last = operands[0], operands[-1]
        if op == "integer_pow" and params["y"] == 2:
            return self.make("square", first)
        if (op == "mul" and first is last) or (op == "pow" and number(last) == 2 and not last.shape):
            return self.make("square", first)
        if op == "mul" and self.are_twins(operands) and self.is_difference(first):
            return self.make("neg", self.make("square", first))
        if op == "square":
            return self.make("square", *first.operands) if _is_size(first) else self._under_root(first)
        if op in ("sqrt", "pow") and first in self.vanishing:
            return self.make("root", *operands)
        if op == "sub" and self.are_twins(operands):
            return self._subtracted_first(first)
        if op in ("add", "sub") and not like.shape:
            return self._unexpanded([*_multiples(first, 1), *_multiples(last, 1 if op == "add" else -1)])
        if op == "dot_general" and len(like.shape) == 1 and first.shape == last.shape == like.shape:
            return self.make("mul", first, last)  # It sums nothing.
        if is_inner(op, operands, like):
            if any(map(is_pair, operands)):  # A batch of these is slow.
                return self._total(self.make("mul", first, last))
            for u, twin in (operands, operands[::-1]):  # 2 * x @ z is (2 x)·z.
                if (parts := scaled(u)) and not parts[1].shape and self.twins[parts[0]] is twin:
                    return self.make(u.op, self.add(op, [parts[0], twin], like, source, **params), parts[1])
        if op in SELECTIONS and first.op in ENTRYWISE and first.shape:
            return self._selected_first(
                first, like, lambda n, like: self.add(op, [n], like, source, **params)
            )
        return None

    def _total(self, node: Node) -> Node:
        like = jax.ShapeDtypeStruct((), node.dtype)
        return self.add("reduce_sum", [node], like, axes=tuple(range(len(node.shape))))

    def _selected_first(self, node: Node, like: Any, select: Callable[[Node, Any], Node]) -> Node | None:
        """x[:2] − z[:2] for (x − z)[:2]."""
        inside, edge = region(node)
        if len(inside) > _MOST_COPIED or any(own.shape not in ((), node.shape) for own in edge):
            return None
        moved = lambda own: jax.ShapeDtypeStruct(like.shape if own.shape else (), own.dtype)
        new = {own: select(own, moved(own)) if own.shape else own for own in edge}
        for own in inside:
            new[own] = self.add(own.op, [new[n] for n in own.operands], moved(own), own.source, **own.params)
        return new[node]

    def _unexpanded(self, terms: list[tuple[Node, float]]) -> Node | None:
        """c ‖u − u′‖² for c (u·u + u′·u′ − 2 u·u′), which cancels."""
        weights = {frozenset(_factors(node)): c for node, c in terms}
        sides = next((own for own in weights if len(own) == 2), frozenset())
        if len(terms) != 3 or not self.are_twins(pair := sorted(sides, key=lambda n: 2 in n.reads)):
            return None
        c = weights[sides] / -2
        if is_pair(pair[0]) or weights != {sides: -2 * c} | {frozenset([own]): c for own in pair}:
            return None
        total = self._total(self.make("square", self.make("sub", *pair)))
        return total if c == 1 else self.make("mul", total, self.constant(np.array(c, total.dtype)))

    def _subtracted_first(self, node: Node) -> Node | None:
        """(u − u′) · p for u · p − u′ · p, which keeps the digits of close points far from the origin."""
        subtract = lambda u: self.make("sub", u, self.twins[u])
        if parts := scaled(node):
            return self.make(node.op, subtract(parts[0]), parts[1])
        shifted = node.op in ("add", "sub") and is_fixed(node.operands[1])
        return subtract(node.operands[0]) if shifted and node.operands[0].shape == node.shape else None

    def _under_root(self, node: Node) -> Node | None:
        """The square of a norm or of its multiple. Without the root, it has every derivative at 0."""
        if (parts := scaled(node)) and (square := self._under_root(parts[0])):
            return self.make(node.op, self.make(node.op, square, parts[1]), parts[1])
        total = node.operands[0] if node.op == "root" and len(node.operands) == 1 else None
        return total if total and total.op == "reduce_sum" and total.operands[0].op == "square" else None


def _multiples(node: Node, c: float, depth: int = 3) -> list[tuple[Node, float]]:
    """c · node as a sum of multiples of other nodes."""
    if depth and node.op in ("add", "sub", "neg"):
        signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}[node.op]
        return [
            t for own, s in zip(node.operands, signs, strict=True) for t in _multiples(own, s * c, depth - 1)
        ]
    if depth and (parts := scaled(node)) and (p := number(parts[1])):
        return _multiples(parts[0], c * p if node.op == "mul" else c / p, depth - 1)
    return [(node, c)]


def _factors(node: Node) -> Sequence[Node]:
    """Those of an inner product, however it is spelled; or the one of a squared norm. Otherwise none."""
    if is_inner(node.op, node.operands, node):
        return node.operands
    term = node.operands[0] if node.op == "reduce_sum" else node
    product = term.op in ("mul", "square") or (term.op == "integer_pow" and term.params["y"] == 2)
    return term.operands if product and all(own.dtype == term.dtype for own in term.operands) else ()


def _is_size(node: Node) -> bool:
    return node.op == "abs" and node.operands[0].dtype == node.dtype
