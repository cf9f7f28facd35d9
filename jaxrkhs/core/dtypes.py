"""The precision that work is done in. No global setting changes.

The *working* precision is JAX's, at this moment and in this thread. The *caller's* is the one that the user
had set. They differ within `in_float64`, where a fit runs unless the user traces it.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np

from .aliases import P, PyTree, T
from .arrays import in_precision, is_placed, to_device, working_dtype
from .tracing import is_traced, is_untraced

_CALLERS: ContextVar[np.dtype | None] = ContextVar("callers_dtype", default=None)


def callers_dtype() -> np.dtype:
    return working_dtype() if (own := _CALLERS.get()) is None else own


@contextmanager
def in_float64() -> Iterator[None]:
    """JAX rounds a float64 array that leaves this, so results must leave by `retyped` or `on_host`."""
    token = _CALLERS.set(callers_dtype())
    try:
        with in_precision(np.float64), jax.numpy_dtype_promotion("standard"):
            yield
    finally:
        _CALLERS.reset(token)


def in_float64_unless_traced(fn: Callable[P, T]) -> Callable[P, T]:
    """JAX cannot change its precision within jit, vmap or grad."""

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> T:
        if not is_untraced():
            return fn(*args, **kwargs)
        with in_float64():
            return fn(*args, **kwargs)

    return call


def is_solving_in_float64() -> bool:
    """Whether this is within `in_float64`, even if a part of the work has gone back to float32."""
    return _CALLERS.get() is not None


@contextmanager
def in_callers_precision() -> Iterator[None]:
    """For what goes into the model, such as its kernel and its points."""
    with in_precision(callers_dtype()):
        yield


def retyped(tree: T, dtype: np.dtype | None = None) -> T:
    """The tree's floats in `dtype`, or in the working precision, except in a node that `keeps_precision`."""
    dtype = working_dtype() if dtype is None else dtype

    def own(leaf: Any) -> Any:
        if getattr(leaf, "dtype", dtype) == dtype or leaf.dtype not in (np.float32, np.float64):
            return leaf
        with np.errstate(over="ignore"):
            return leaf.astype(dtype) if is_traced(leaf) or is_placed(leaf) else to_device(leaf, dtype)

    return jax.tree.map(own, tree, is_leaf=lambda node: hasattr(node, "keeps_precision"))


def on_host(tree: T) -> T:
    """The tree with its concrete float64 arrays in NumPy, where they keep their digits."""
    wide = lambda leaf: isinstance(leaf, jax.Array) and leaf.dtype == np.float64 != callers_dtype()
    return jax.tree.map(lambda leaf: np.asarray(leaf) if wide(leaf) and not is_traced(leaf) else leaf, tree)


def in_precision_of(dtype: np.dtype, fn: Callable[..., T], *args: PyTree) -> T:
    """fn(*args) in a precision that may be below the working one. The result stays in it."""
    if dtype == working_dtype():
        return fn(*args)
    args = retyped(args, dtype)
    with in_precision(dtype):
        return fn(*args)
