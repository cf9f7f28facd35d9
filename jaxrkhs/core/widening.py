"""First derivatives in float64 for a caller that has float32.

JAX would round the insides of a derivative when it transposes or batches them. So the whole linear map is
one primitive, which takes and gives float32.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .aliases import PyTree, T
from .dtypes import in_float64
from .tracing import eagerly, is_eager

_Linear = Callable[..., Sequence[Array]]
_Shapes = tuple[tuple[int, ...], ...]

_linear = Primitive("linear_in_float64")
_linear.multiple_results = True


def with_float64_derivative(fn: Callable[[list[Array]], T], values: list[Array]) -> T:
    """fn(values), where fn works in either precision. A second derivative has float32."""

    def flat(*values: Array) -> list[Array]:
        return jax.tree.leaves(fn(list(values)))

    def derivative(primals: PyTree, tangents: PyTree) -> PyTree:
        if not is_eager(primals):
            return jax.jvp(fn, primals, tangents)
        leaves, structure = jax.tree.flatten(results := own(*primals))
        with in_float64():
            _, linear = eagerly(lambda: jax.linearize(flat, *_widened(primals[0])))()
        changes = _linear.bind(*tangents[0], fn=linear, shapes=tuple(map(np.shape, leaves)))
        return results, jax.tree.unflatten(structure, changes)

    own = jax.custom_jvp(fn)
    own.defjvp(derivative)
    return own(values)


def _widened(arrays: Sequence[Array]) -> list[Array]:
    return [jnp.asarray(v, np.float64) for v in arrays]


def _apply(*arrays: Array, fn: _Linear, shapes: _Shapes) -> list[Array]:
    with in_float64():
        return [v.astype(np.float32) for v in fn(*_widened(arrays))]


def _lower(*args: Any, **params: Any) -> Any:
    with in_float64():
        return mlir.lower_fun(_apply)(*args, **params)


def _transpose(cotangents: Sequence[Any], *arrays: Any, fn: _Linear, shapes: _Shapes) -> Any:
    inputs = tuple(v.aval.shape if ad.is_undefined_primal(v) else np.shape(v) for v in arrays)

    def transposed(*right: Array) -> Sequence[Array]:
        return jax.linear_transpose(fn, *(jax.ShapeDtypeStruct(s, np.float64) for s in inputs))(list(right))

    found = _linear.bind(*map(ad.instantiate_zeros, cotangents), fn=transposed, shapes=inputs)
    return [own if ad.is_undefined_primal(v) else None for own, v in zip(found, arrays, strict=True)]


def _batch(arrays: Sequence[Array], axes: Sequence[int | None], fn: _Linear, shapes: _Shapes) -> Any:
    size = next(v.shape[axis] for v, axis in zip(arrays, axes, strict=True) if axis is not None)
    many = jax.vmap(lambda *own: list(fn(*own)), tuple(axes))
    return _linear.bind(*arrays, fn=many, shapes=tuple((size, *s) for s in shapes)), [0] * len(shapes)


_linear.def_impl(_apply)
_linear.def_abstract_eval(lambda *_, fn, shapes: [ShapedArray(s, np.float32) for s in shapes])
mlir.register_lowering(_linear, _lower)
ad.deflinear2(_linear, _transpose)
batching.primitive_batchers[_linear] = _batch
