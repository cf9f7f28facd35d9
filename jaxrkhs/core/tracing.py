"""The difference between concrete values, and those that jit, vmap or grad is tracing.

The same code serves both. On concrete values, `while_loop` and `when` run in Python, where a fit can show
progress, be interrupted and raise. On traced ones they run inside the program, where a check is either
skipped (`if_concrete`, `surely`) or turns the result into NaN (`poisoned`).
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state

from .aliases import P, PyTree, Scalar, T
from .division import current_division, whole

with jax.core.eval_context():
    _UNTRACED = get_opaque_trace_state()


@jax.jit
def _nothing() -> int:
    return 0


def is_traced(*trees: PyTree) -> bool:
    return any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, jax.tree.leaves(trees))))


def is_untraced() -> bool:
    """Whether no transformation at all is under way."""
    return get_opaque_trace_state() == _UNTRACED


def is_eager(*trees: PyTree) -> bool:
    """Whether work on these values gives concrete results. Inside jit or scan, no work does."""
    if is_traced(trees):
        return False
    # Comparing the states spares a call of compiled code, and a fit asks at every step.
    return is_untraced() or not isinstance(_nothing(), jax.core.Tracer)


def require_concrete(name: str, *trees: PyTree, remedy: str = "Call it outside jit, vmap and grad.") -> None:
    if is_traced(trees):
        raise TypeError(f"{name} needs concrete values. {remedy}")


def require_eager(name: str, *trees: PyTree, instead: str = "rk.fit") -> None:
    if not is_eager(*trees):
        raise TypeError(
            f"{name} cannot run under jit, vmap or grad. Call it outside; {instead} works under them."
        )


def if_concrete(fn: Callable[P, T]) -> Callable[P, T | None]:
    """For a check or a shortcut that must read its arguments. If any is traced, the result is None."""
    return functools.wraps(fn)(lambda *args, **named: None if is_traced(args, named) else fn(*args, **named))


def surely(flag: Scalar) -> bool:
    """Whether the flag is concrete and true."""
    return not is_traced(flag) and bool(flag)


def poisoned(result: Array, fault: Scalar) -> Array:
    """The result, with NaN where a traced fault is true. The caller reports a concrete one."""
    return result * jnp.where(fault, jnp.nan, 1) if is_traced(fault) else result


def namespace(*trees: PyTree) -> Any:
    return jnp if is_traced(trees) else np


def eagerly(fn: Callable[..., T]) -> Callable[..., T]:
    """Run `fn` at once, even inside jit. It must touch no traced value."""

    @functools.wraps(fn)
    def call(*args: PyTree, **kwargs: PyTree) -> T:
        with jax.core.eval_context():
            return fn(*args, **kwargs)

    return call


def frozen(tree: T) -> T:
    """The tree without derivatives. Under grad alone its values are then concrete."""
    return jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf) if is_traced(leaf) else leaf, tree)


def split_traced(tree: T) -> tuple[list[Array], Callable[[Sequence[Any]], T]]:
    """The traced leaves; and a function that puts others in their place, and holds on to none of them."""
    leaves, structure = jax.tree.flatten(tree)
    rest = [None if is_traced(leaf) else leaf for leaf in leaves]

    def fill(values: Sequence[Any]) -> T:
        given = iter(values)
        return jax.tree.unflatten(structure, [next(given) if leaf is None else leaf for leaf in rest])

    return list(filter(is_traced, leaves)), fill


def hoisted(fn: Callable[..., list[Array]], *args: Array) -> tuple[Callable[..., list[Array]], list[Array]]:
    """`fn`, traced, taking first a list of the traced values that it closed over; and that list."""
    closed = jax.make_jaxpr(fn)(*args)
    read, constants = split_traced(closed.consts)
    jaxpr = closed.jaxpr.replace(constvars=closed.jaxpr.constvars)  # Recent JAX keeps their values otherwise.
    return lambda read, *args: jax.core.eval_jaxpr(jaxpr, constants(read), *args), read


def fetch(tree: T) -> tuple[Any, T]:
    """NumPy and the tree as NumPy arrays; or, if any of it is traced, jax.numpy and the tree."""
    leaves, structure = jax.tree.flatten(tree)
    if is_traced(leaves):
        return jnp, tree
    if current_division():
        return np, jax.device_get(jax.tree.map(whole, tree))
    if jax.default_backend() != "cpu":
        return np, jax.device_get(tree)
    # With no transfers to overlap, this is several times as fast, and a fit calls it at every step.
    return np, jax.tree.unflatten(structure, [np.asarray(x) if hasattr(x, "shape") else x for x in leaves])


def while_loop(going: Callable[[T], Scalar], step: Callable[[T], T], state: T) -> T:
    while not is_traced(flag := going(state), state):
        if not flag:
            return state
        state = step(state)
    return jax.lax.while_loop(going, lambda state: _like(state, step(state)), state)


def when(flag: Scalar, change: Callable[[T], T], state: T) -> T:
    """change(state) if `flag`, and otherwise the state as it is."""
    if is_traced(flag):
        return jax.lax.cond(flag, lambda: _like(state, change(state)), lambda: _like(state, state))
    return change(state) if flag else state


def choose(flag: Scalar, first: T, second: T) -> T:
    return when(flag, lambda _: first, second)


def _like(model: PyTree, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda old, new: jnp.asarray(new, jnp.result_type(old)), model, tree)
