"""A traced program as a graph, with its calls opened and one node for each distinct value."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from ..core import PyTree, working_dtype
from ..core.jaxprs import Traced, called_program, content, opened, parameter_form, rule, value_of
from ..core.precision import trace_precisely


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    op: str  # A primitive's name, "input" or "constant".
    operands: tuple["Node", ...]
    shape: tuple[int, ...]
    dtype: Any
    params: dict[str, Any]  # The primitive's; and "output", if it has several.
    reads: frozenset[int]  # The positions of the function's arguments that it depends on.
    number: int  # Above those of its operands.
    source: tuple[Traced, Any] | None  # Its jaxpr and its equation.


class Graph(NamedTuple):
    inputs: tuple[Node, ...]  # One for each leaf of the arguments.
    outputs: tuple[Node, ...]


def cone(outputs: Iterable[Node], given: Collection[Node] = ()) -> list[Node]:
    """The nodes that must be computed, in order, to get the outputs from those given."""
    found, waiting = set[Node](), list(outputs)
    while waiting:
        if (node := waiting.pop()) not in found and node not in given:
            found.add(node)
            waiting += node.operands
    return sorted(found, key=lambda node: node.number)


class Builder:
    """It keeps each operation as it was traced, and so does not open a call that has its own derivative."""

    def __init__(self) -> None:
        self.nodes: dict[Hashable, Node] = {}

    def add(self, op: str, operands: Sequence[Node], like: Any, source: Any = None, /, **params: Any) -> Node:
        """`like` has the shape and the dtype."""
        form = content(params["value"]) if op == "constant" else parameter_form(tuple(params.items()))
        if (key := (op, *operands, like.shape, like.dtype, form)) not in self.nodes:
            reads = frozenset([params["argument"]] if op == "input" else ()).union(
                *(o.reads for o in operands)
            )
            own = tuple(operands), like.shape, like.dtype, params, reads, len(self.nodes), source
            self.nodes[key] = Node(op, *own)
        return self.nodes[key]

    def constant(self, value: Any) -> Node:
        return self.add("constant", (), value, value=value)

    def call(self, program: Traced, operands: Sequence[Node]) -> list[Node]:
        jaxpr, constants = opened(program), map(self.constant, getattr(program, "consts", ()))
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands], strict=True))
        read = lambda atom: self.constant(value_of(atom, {})) if isinstance(atom, Literal) else known[atom]
        for equation in jaxpr.eqns:
            results = self.step(jaxpr, equation, list(map(read, equation.invars)))
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def step(self, jaxpr: Traced, equation: Any, operands: list[Node]) -> list[Node]:
        if not rule(equation) and (called := called_program(equation)):
            return self.call(called, operands)
        op, several = equation.primitive.name, equation.primitive.multiple_results
        return [
            self.add(
                op,
                operands,
                own.aval,
                (jaxpr, equation),
                **equation.params,
                **({"output": i} if several else {}),
            )
            for i, own in enumerate(equation.outvars)
        ]

    def graph(self, fn: Callable[..., PyTree], *args: PyTree) -> Graph:
        """Only the arguments' shapes and dtypes count."""
        inputs = [
            self.add("input", (), leaf, argument=i, leaf=j)
            for i, arg in enumerate(args)
            for j, leaf in enumerate(jax.tree.leaves(arg))
        ]
        return Graph(tuple(inputs), tuple(self.call(trace_precisely(fn, *args)[0], inputs)))


def by_shapes(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` of pytrees' shapes and dtypes, remembered. Their static parts, such as a `Program`, count too."""

    @functools.lru_cache(64)
    def remembered(structure: Any, leaves: tuple[Any, ...], _: np.dtype) -> Any:
        return fn(*jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*leaf) for leaf in leaves]))

    @functools.wraps(fn)
    def call(*args: PyTree) -> Any:
        leaves, structure = jax.tree.flatten(args)
        arrays = (leaf if hasattr(leaf, "shape") else np.asarray(leaf) for leaf in leaves)
        shapes = tuple((leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype, True)) for leaf in arrays)
        return remembered(structure, shapes, working_dtype())

    return call
