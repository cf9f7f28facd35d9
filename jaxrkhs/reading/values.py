"""A graph's values, in NumPy unless they are traced, so that nothing is compiled.

Each array has a leading axis of cases, perhaps of length 1. With no other axis, it fills its node's shape.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from ..core import eagerly, is_traced, namespace
from ..core.jaxprs import alone
from .graph import Node

Values = dict[Node, np.ndarray]

_RENAMED = {"sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negative", "pow": "power"}
_RENAMED |= {"max": "maximum", "min": "minimum", "gt": "greater", "ge": "greater_equal", "eq": "equal"}
_RENAMED |= {"lt": "less", "le": "less_equal", "ne": "not_equal", "rem": "fmod", "atan": "arctan"}
_RENAMED |= {"and": "bitwise_and", "or": "bitwise_or", "not": "invert", "asinh": "arcsinh"}
_SAME = "add abs exp expm1 log log1p sqrt square sign floor ceil sin cos tan tanh sinh"
_SPECIAL = {"lgamma": "gammaln"} | {op: op for op in ("erf", "erfc", "log_ndtr")}


def _elementwise(xp: Any, special: Any) -> dict[str, Callable[..., Any]]:
    return {
        **{op: getattr(xp, name) for op, name in (_RENAMED | {op: op for op in _SAME.split()}).items()},
        **{op: getattr(special, name) for op, name in _SPECIAL.items()},
        "select_n": lambda i, *cases: xp.select([i == k for k in range(len(cases))], list(cases)),
        "defined": lambda u: u == u,
        "copy": lambda u: u,  # Of one number, into any shape.
        "custom": lambda u: u,  # With a derivative of the user's own.
    }


ELEMENTWISE, _TRACED = _elementwise(np, scipy.special), _elementwise(jnp, jax.scipy.special)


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
        traced = is_traced(operands := [known[own] for own in node.operands])
        own = jax.dtypes.canonicalize_dtype(node.dtype) if traced and _is_numeric(node) else node.dtype
        fn = _is_numeric(node) and (MOVING.get(node.op) or _OTHERS.get(node.op))
        if _is_numeric(node) and (fn or node.op in ELEMENTWISE):
            operands = _as_traced(node, operands, exact)
        if node.op in ELEMENTWISE and _is_numeric(node) and not (node.op == "div" and own.kind != "f"):
            operands = [u.ravel() for u in operands] if node.op == "copy" else operands
            rank = max(u.ndim for u in operands)
            aligned = (u.reshape(*u.shape, *[1] * (rank - u.ndim)) for u in operands)
            found = (_TRACED if traced else ELEMENTWISE)[node.op](*aligned)
        elif fn and not (traced and node.source):
            cases = max(map(len, operands), default=1)
            full = map(partial(filled, cases=cases), operands, node.operands)
            found = fn(*full, **node.params | {"shape": node.shape})
        elif exact or fn:
            found = _in_jax(node, operands) if traced else to_host(eagerly(_in_jax)(node, operands))
        else:
            found = np.full(1, np.nan)
        known[node] = found.astype(own, copy=False) if exact and _is_numeric(node) else found
    return known


def _as_traced(node: Node, operands: list[Any], exact: bool) -> list[Any]:
    """With the dtypes that its equation had, since a formula drops casts. Unless `exact`, floats are wide."""
    dtypes = [atom.aval.dtype for atom in node.source[1].invars] if node.source else [float] * len(operands)
    wide = (float if np.dtype(own).kind == "f" and not exact else own for own in dtypes)
    return [u.astype(own, copy=False) for u, own in zip(operands, wide, strict=True)]


def _is_numeric(node: Node) -> bool:
    """Random keys are not."""
    return all(isinstance(own.dtype, np.dtype) for own in (node, *node.operands))


def to_host(leaf: Any) -> Any:
    return np.asarray(leaf) if isinstance(leaf.dtype, np.dtype) and not is_traced(leaf) else leaf


def filled(values: np.ndarray, node: Node, cases: int | None = None) -> np.ndarray:
    padded = values.reshape(*values.shape, *[1] * (len(node.shape) + 1 - values.ndim))
    return namespace(values).broadcast_to(padded, (cases or len(values), *node.shape))


def _in_jax(node: Node, operands: list[Any]) -> Any:
    if node.op == "constant":
        return node.params["value"][None]
    assert node.source
    fn = lambda *args: jax.core.eval_jaxpr(alone(*node.source), [], *args)[node.params.get("output", 0)]
    full = [
        filled(u, own).astype(atom.aval.dtype) if isinstance(u.dtype, np.dtype) else u
        for u, own, atom in zip(operands, node.operands, node.source[1].invars, strict=True)
    ]
    axes, cases = [0 if len(u) > 1 else None for u in full], max(map(len, full), default=1)
    return jax.vmap(fn, axes, axis_size=cases)(*(u if len(u) > 1 else u[0] for u in full))
