"""Models that keep float64 though the caller has float32, because rounding would spoil them.

Their coefficients are NumPy arrays, and their points are marked `Wide`. Their kernels are the caller's.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from ..core import (
    T,
    callers_dtype,
    in_float64,
    is_traced,
    is_wide,
    on_host,
    retyped,
    working_dtype,
)
from ..core.padding import rearrange
from ..core.widening import traced_widely
from ..kernels import Kernel, Points

_REMEDY = "Call it outside jit, vmap and grad, or fit it with a larger penalty."


def is_input(node: object) -> bool:
    """Whether this part of a model came from the user. Its other arrays are coefficients."""
    return isinstance(node, Points | Kernel)


def kept_wide(model: T) -> T:
    """A model of float64 arrays, in a form that can leave `in_float64`."""

    def own(node: Any) -> Any:
        if isinstance(node, Points):
            return node.as_wide()
        return retyped(node, callers_dtype()) if isinstance(node, Kernel) else on_host(node)

    return jax.tree.map(own, model, is_leaf=is_input)


def keeps_float64(model: object) -> bool:
    if not (working_dtype() == np.float32 and getattr(model, "_is_wide", False)):
        return False
    leaves = jax.tree.leaves(model, is_leaf=is_input)
    if any(getattr(leaf, "dtype", None) == np.float32 for leaf in leaves):
        raise TypeError(
            "This model keeps float64, but JAX has rounded its coefficients, as jit and device_put do. Use "
            "the model as the fit returned it: close over it, as in jax.jit(sol), or call it outside jit."
        )
    return True


def in_models_precision(method: Callable[..., T]) -> Callable[..., T]:
    """For a method of a model, whose arguments may be other models."""

    @functools.wraps(method)
    def call(*args: Any) -> T:
        for arg in args:
            if hasattr(arg, "_in_float64"):  # It is `InDigits`, whose module builds on this one.
                return arg._in_float64(method, *args)
        if not any(map(keeps_float64, args)):
            return method(*args)
        if is_traced(args):
            raise TypeError(f"This model keeps float64, which JAX would round if it traced it. {_REMEDY}")
        with jax.core.eval_context(), in_float64():
            return kept_wide(method(*retyped(args)))

    return call


def at_any_points(values: Callable[[Any, Points], Array]) -> Callable[[Any, Points], Array]:
    """`in_models_precision` for values(model, X), which also takes a traced X."""

    @functools.wraps(values)
    def call(model: Any, X: Points) -> Array:
        if keeps_float64(model) and is_traced(X):
            return traced_widely(lambda: retyped(values(retyped(model), X), callers_dtype()))
        return in_models_precision(values)(model, X)

    return call


def combined(fn: Callable[..., Any], *arrays: Any) -> Array:
    """`rearrange`, in float64 and on the host if any of the arrays keeps that."""
    if any(map(is_wide, arrays)) and not is_traced(arrays):
        return fn(np, *map(np.asarray, arrays))
    return rearrange(fn, *arrays)
