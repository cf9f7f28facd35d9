"""The values of a graph's nodes, from those of others."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from ..core.jaxprs import alone, inner_programs
from .graph import Node, cone


def run(outputs: Iterable[Node], given: dict[Node, Any], **ops: Callable[..., Array]) -> list[Any]:
    """The outputs' values, with `ops` in place of those operations. Entrywise ones take any shape."""
    known, results = dict(given), dict[Any, Any]()
    for node in cone(outputs := list(outputs), given):
        args = [known[own] for own in node.operands]
        if node.op == "constant":
            known[node] = node.params["value"]
        elif node.op in ops:
            known[node] = ops[node.op](*args)
        elif node.op == "select_n":  # It alone does not broadcast.
            known[node] = jax.lax.select_n(*jnp.broadcast_arrays(*args))
        elif node.source is None:  # The graph's own, which was not traced.
            known[node] = (_root if node.op == "root" else getattr(jax.lax, node.op))(*args, **node.params)
        elif "output" in node.params or inner_programs(node.source[1]):
            if (key := (id(node.source[1]), *node.operands)) not in results:
                results[key] = jax.core.eval_jaxpr(alone(*node.source), [], *args)
            known[node] = results[key][node.params.get("output", 0)]
        else:
            known[node] = node.source[1].primitive.bind(*args, **node.params)
    return [known[node] for node in outputs]


@jax.custom_jvp
def _root(u: Array, *power: Array) -> Array:
    """√u or u to a power, where u is 0 at x = z. In place of an infinite slope there, it has 0."""
    return jax.lax.pow(u, *power) if power else jax.lax.sqrt(u)


def _root_jvp(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    (u, *power), value = primals, _root(*primals)
    base = jnp.where(steep := (u == 0) & (power[0] < 1 if power else True), 1, u)
    slope = power[0] * base ** (power[0] - 1) if power else 0.5 * jax.lax.rsqrt(base)
    # This 0 has no derivative. So a second derivative at x = z is nan, where a constant would make it wrong.
    zero = jnp.sqrt(jnp.where(steep, u, 1))
    slopes = jnp.where(steep, zero, slope), value * jnp.log(jnp.where(u == 0, 1, u))
    moving = [s * t for s, t in zip(slopes, tangents, strict=False) if not isinstance(t, SymbolicZero)]
    return value, sum(moving[1:], moving[0])


_root.defjvp(_root_jvp, symbolic_zeros=True)
