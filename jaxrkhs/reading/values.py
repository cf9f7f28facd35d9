"""A graph's values, in NumPy, so that nothing is compiled.

Each array has a leading axis of cases, perhaps of length 1. With no other axis, it fills its node's shape.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax
import numpy as np
from scipy import special

from ..core import eagerly
from ..core.jaxprs import alone
from .graph import Node

Values = dict[Node, np.ndarray]

_RENAMED = {"sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negative", "pow": "power"}
_RENAMED |= {"max": "maximum", "min": "minimum", "gt": "greater", "ge": "greater_equal", "eq": "equal"}
_RENAMED |= {"lt": "less", "le": "less_equal", "ne": "not_equal", "rem": "fmod", "atan": "arctan"}
_RENAMED |= {"and": "bitwise_and", "or": "bitwise_or", "not": "invert", "asinh": "arcsinh"}
_SAME = "add abs exp expm1 log log1p sqrt square sign floor ceil sin cos tan tanh sinh"
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{op: getattr(np, name) for op, name in (_RENAMED | {op: op for op in _SAME.split()}).items()},
    **{op: getattr(special, op) for op in ("erf", "erfc", "log_ndtr")},
    "lgamma": special.gammaln,
    "select_n": lambda i, *cases: np.select([i == k for k in range(len(cases))], cases),
    "copy": lambda u: u,  # Of one number, into any shape.
    "custom": lambda u: u,  # With a derivative of the user's own.
}


def _shifted(axes: Iterable[int]) -> tuple[int, ...]:
    return tuple(axis + 1 for axis in axes)


def _broadcast(u: np.ndarray, shape: tuple[int, ...], broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    return np.expand_dims(u, _shifted(set(range(len(shape))) - set(broadcast_dimensions)))


def _slice(u: np.ndarray, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> np.ndarray:
    return u[:, *map(slice, start_indices, limit_indices, strides or [1] * len(start_indices))]


def _dot(u: np.ndarray, v: np.ndarray, dimension_numbers: Any, **_: Any) -> np.ndarray:
    (summed, paired), (batch, partner) = map(lambda pair: map(_shifted, pair), dimension_numbers)
    left, same = list(range(u.ndim)), dict(zip((0, *paired, *partner), (0, *summed, *batch), strict=True))
    right = [same.get(axis, u.ndim + axis) for axis in range(v.ndim)]
    free = [axis for axis in left + right if axis not in same.values()]
    return np.einsum(u, left, v, right, [0, *batch, *free], optimize=True)


MOVING: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "reshape": lambda u, shape, dimensions, **_: (
        u.transpose(0, *_shifted(dimensions)) if dimensions else u
    ).reshape(len(u), *shape),
    "squeeze": lambda u, dimensions, **_: u.squeeze(_shifted(dimensions)),
    "transpose": lambda u, permutation, **_: u.transpose(0, *_shifted(permutation)),
    "rev": lambda u, dimensions, **_: np.flip(u, _shifted(dimensions)),
    "concatenate": lambda *us, dimension, **_: np.concatenate(us, dimension + 1),
    "stack": lambda *us, axis, **_: np.stack(us, axis + 1),
    "unstack": lambda u, axis, output, **_: u.take(output, axis + 1),
    "split": lambda u, axis, sizes, output, **_: np.split(u, np.cumsum(sizes), axis + 1)[output],
}
_OTHERS: dict[str, Callable[..., Any]] = {
    "constant": lambda value, **_: np.asarray(value)[None],
    "iota": lambda shape, dimension, **_: _broadcast(np.arange(shape[dimension])[None], shape, [dimension]),
    "convert_element_type": lambda u, new_dtype, **_: u.astype(new_dtype),
    "integer_pow": lambda u, y, **_: u**y,
    "reduce_sum": lambda u, axes, **_: u.sum(_shifted(axes)),
    "reduce_max": lambda u, axes, **_: u.max(_shifted(axes)),
    "dot_general": _dot,
}


@np.errstate(all="ignore")
def evaluate(nodes: Iterable[Node], given: Values, exact: bool = False) -> Values:
    """If `exact`, each node keeps its dtype, and JAX runs what NumPy cannot. Otherwise that gives NaN."""
    known = dict(given)
    for node in nodes:
        operands = [known[own] for own in node.operands]
        if node.op in ELEMENTWISE and not (node.op == "div" and node.dtype.kind != "f"):
            operands = [u.ravel() for u in operands] if node.op == "copy" else operands
            if node.dtype.kind == "f":
                operands = [u.astype(node.dtype if exact else float, copy=False) for u in operands]
            rank = max(u.ndim for u in operands)
            found = ELEMENTWISE[node.op](*(u.reshape(*u.shape, *[1] * (rank - u.ndim)) for u in operands))
        elif (fn := MOVING.get(node.op) or _OTHERS.get(node.op)) and _is_numeric(node):
            cases = max(map(len, operands), default=1)
            full = map(partial(filled, cases=cases), operands, node.operands)
            found = fn(*full, **node.params | {"shape": node.shape})
        else:
            found = _in_jax(node, operands) if exact else np.full(1, np.nan)
        known[node] = found.astype(node.dtype, copy=False) if exact and _is_numeric(node) else found
    return known


def _is_numeric(node: Node) -> bool:
    """Random keys are not."""
    return all(isinstance(own.dtype, np.dtype) for own in (node, *node.operands))


def to_host(leaf: Any) -> Any:
    return np.asarray(leaf) if isinstance(leaf.dtype, np.dtype) else leaf


def filled(values: np.ndarray, node: Node, cases: int | None = None) -> np.ndarray:
    padded = values.reshape(*values.shape, *[1] * (len(node.shape) + 1 - values.ndim))
    return np.broadcast_to(padded, (cases or len(values), *node.shape))


@eagerly
def _in_jax(node: Node, operands: list[Any]) -> Any:
    if node.op == "constant":
        return node.params["value"][None]
    assert node.source
    fn = lambda *args: jax.core.eval_jaxpr(alone(*node.source), [], *args)[node.params.get("output", 0)]
    full = [
        filled(u, own) if isinstance(u, np.ndarray) else u
        for u, own in zip(operands, node.operands, strict=True)
    ]
    axes = [0 if len(u) > 1 else None for u in full]
    found = jax.vmap(fn, axes, axis_size=max(map(len, full), default=1))(
        *(u if len(u) > 1 else u[0] for u in full)
    )
    return np.asarray(found) if isinstance(node.dtype, np.dtype) else found
