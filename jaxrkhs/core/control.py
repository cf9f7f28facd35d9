"""Control flow that runs in Python on concrete values, and inside the program on traced ones.

In Python a fit can show progress and be interrupted, and its bookkeeping needs no compilation.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .arrays import PyTree, is_traced

T = TypeVar("T")


def namespace(*trees: PyTree) -> Any:
    return jnp if is_traced(trees) else np


def eagerly(fn: Callable[..., T]) -> Callable[..., T]:
    """Run `fn` at once, even inside jit. It must touch no traced value."""

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> T:
        with jax.core.eval_context():
            return fn(*args, **kwargs)

    return call


def frozen(tree: T) -> T:
    """The tree without derivatives. Under grad alone its values are then concrete."""
    return jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf) if is_traced(leaf) else leaf, tree)


def fetch(tree: T) -> tuple[Any, T]:
    """NumPy and the tree as NumPy arrays; or, if any of it is traced, jax.numpy and the tree."""
    leaves, structure = jax.tree.flatten(tree)
    if is_traced(leaves):
        return jnp, tree
    if jax.default_backend() != "cpu":
        return np, jax.device_get(tree)
    # With no transfers to overlap, this is several times as fast, and a fit calls it at every step.
    return np, jax.tree.unflatten(structure, [np.asarray(x) if hasattr(x, "shape") else x for x in leaves])


def while_loop(going: Callable[[T], Any], step: Callable[[T], T], state: T) -> T:
    while not is_traced(flag := going(state), state):
        if not flag:
            return state
        state = step(state)
    return jax.lax.while_loop(going, lambda state: _like(state, step(state)), state)


def when(flag: Any, change: Callable[[T], T], state: T) -> T:
    """change(state) if `flag`, and otherwise the state as it is."""
    if is_traced(flag):
        return jax.lax.cond(flag, lambda: _like(state, change(state)), lambda: _like(state, state))
    return change(state) if flag else state


def choose(flag: Any, first: T, second: T) -> T:
    return when(flag, lambda _: first, second)


def _like(model: PyTree, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda old, new: jnp.asarray(new, jnp.result_type(old)), model, tree)
