"""Float64 numbers as float32 digits, in which form they and their derivatives can pass through JAX.

Two words would hold the numbers. But reverse mode adds up the cotangents of each use, and would round them.
So the digits have fixed place values, and half of each word is spare: a sum of 4,096 of them is exact.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .aliases import PyTree
from .arrays import to_device, working_dtype
from .tracing import fetch, is_traced

_PLACES = 2.0 ** np.arange(-108, 121, 12)  # They cover float32's range.


class Digits(NamedTuple):
    """The numbers are the sums over the last axis."""

    places: Array

    def keeps_precision(self) -> None:
        """A mark for `retyped`."""


def to_digits(x: Any) -> Digits:
    return Digits(_split.bind(x) if is_traced(x) else _splitting(x))


def from_digits(tree: PyTree) -> Any:
    """The tree with numbers in the working precision for its `Digits`."""

    def own(node: Any) -> Any:
        if not isinstance(node, Digits):
            return node
        return (_join.bind if is_traced(node) else _joining)(node.places, dtype=working_dtype())

    return jax.tree.map(own, tree, is_leaf=lambda node: isinstance(node, Digits))


@np.errstate(invalid="ignore", over="ignore")
def _splitting(x: Array) -> Array:
    xp, x = fetch(x)
    x = xp.asarray(x)[..., None]
    below = xp.fmod(x, _PLACES.astype(x.dtype).reshape(*[1] * (x.ndim - 1), -1))
    digits = xp.diff(xp.concatenate([xp.zeros_like(x), below, x], -1))
    return to_device(xp.where(xp.isfinite(x), digits, x), np.float32)


def _joining(places: Array, dtype: np.dtype) -> Array:
    return to_device(fetch(places)[1].astype(dtype).sum(-1), dtype)


def _linear(name: str, fn: Any, transpose: Any) -> Primitive:
    def shape(aval: Any, **params: Any) -> Any:
        return jax.make_jaxpr(lambda x: fn(x, **params))(aval).out_avals[0]

    def batch(arrays: Any, axes: Any, **params: Any) -> Any:
        return own.bind(jax.numpy.moveaxis(arrays[0], axes[0], 0), **params), 0

    own = Primitive(name)
    own.def_impl(fn)
    own.def_abstract_eval(shape)
    mlir.register_lowering(own, mlir.lower_fun(fn, multiple_results=False))
    ad.deflinear2(own, transpose)
    batching.primitive_batchers[own] = batch
    return own


# Each is the other's transpose, so that a cotangent has digits too.
_split: Primitive = _linear("to_digits", _splitting, lambda bar, x: [_join.bind(bar, dtype=x.aval.dtype)])
_join: Primitive = _linear("from_digits", _joining, lambda bar, _, dtype: [_split.bind(bar)])
