"""Models that keep float64 though the caller has float32, because rounding would spoil them.

Their coefficients are NumPy arrays, and their points are marked `Wide`. Their kernels are the caller's.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import (
    PyTree,
    T,
    callers_dtype,
    eagerly,
    in_float64,
    is_traced,
    is_wide,
    on_host,
    retyped,
    working_dtype,
)
from ..core.padding import rearrange
from ..kernels import Kernel, Points

_REMEDY = "Call it outside jit, vmap and grad, or fit it with a larger penalty."


def kept_wide(model: T) -> T:
    """A model of float64 arrays, in a form that can leave `in_float64`."""

    def own(node: Any) -> Any:
        if isinstance(node, Points):
            return node.as_wide()
        return retyped(node, callers_dtype()) if isinstance(node, Kernel) else on_host(node)

    return jax.tree.map(own, model, is_leaf=lambda node: isinstance(node, Points | Kernel))


def keeps_float64(model: object) -> bool:
    if not (working_dtype() == np.float32 and getattr(model, "_is_wide", False)):
        return False
    leaves = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, Points | Kernel))
    if not is_traced(model) and any(getattr(leaf, "dtype", None) == np.float32 for leaf in leaves):
        raise TypeError(
            "This model keeps float64, but JAX has rounded its coefficients, as jit and device_put do. "
            "Use the model as the fit returned it."
        )
    return True


def in_models_precision(method: Callable[..., T]) -> Callable[..., T]:
    """For a method of a model, whose arguments may be other models."""

    @functools.wraps(method)
    def call(*args: Any) -> T:
        if not any(map(keeps_float64, args)):
            return method(*args)
        if is_traced(args):
            raise TypeError(f"This model keeps float64, which JAX would round if it traced it. {_REMEDY}")
        with jax.core.eval_context(), in_float64():
            return kept_wide(method(*retyped(args)))

    return call


def at_any_points(values: Callable[[Any, Points], Array]) -> Callable[[Any, Points], Array]:
    """`in_models_precision` for values(model, X), which also takes a traced X if the model is concrete."""

    @functools.wraps(values)
    def call(model: Any, X: Points) -> Array:
        if keeps_float64(model) and is_traced(X) and not is_traced(model):
            return _sealed(lambda X: values(retyped(model), X))(X)
        return in_models_precision(values)(model, X)

    return call


def _sealed(fn: Callable[[Points], Array]) -> Callable[[Points], Array]:
    """fn in float64, as one operation on float32. JAX would round its insides if it traced them again."""

    def exported(X: Points) -> Array:
        with in_float64():
            program = eagerly(jax.export.export(jax.jit(lambda X: retyped(fn(X), callers_dtype()))))
            call = program(jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), X)).call
        return call(X)

    def jacobian(X: Points) -> PyTree:
        # Each value depends on its own point alone.
        return jax.jacrev(lambda values: jnp.sum(fn(X._replace(values=values)), 0))(X.values)

    def derivative(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
        value, slopes = sealed(*primals), _sealed(jacobian)(*primals)
        pairs = zip(jax.tree.leaves(slopes), jax.tree.leaves(tangents[0].values), strict=True)
        lead = value.ndim - 1
        each = ((J * dx[(None,) * lead]).reshape(*J.shape[: lead + 1], -1).sum(-1) for J, dx in pairs)
        return value, jnp.moveaxis(jnp.asarray(sum(each)), lead, 0)

    sealed = jax.custom_jvp(jax.custom_batching.sequential_vmap(exported))
    sealed.defjvp(derivative)
    return sealed


def combined(fn: Callable[..., Any], *arrays: Any) -> Array:
    """`rearrange`, in float64 and on the host if any of the arrays keeps that."""
    if any(map(is_wide, arrays)) and not is_traced(arrays):
        return fn(np, *map(np.asarray, arrays))
    return rearrange(fn, *arrays)
