"""Matrix products in full precision, in users' functions and in their rules for derivatives.

JAX traces a `custom_jvp` or `custom_vjp` rule only when a derivative is taken. By then the setting under
which the function was traced has ended, and on a GPU the rule's products would have 10 bits. So each such
call is put inside another of its own kind, whose rule restores the setting.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Jaxpr, JaxprEqn

from .aliases import PyTree
from .jaxprs import alone, replace_equations, rule

Flat = Callable[..., list[Array]]


def trace_precisely(fn: Callable[..., PyTree], *args: PyTree) -> tuple[Any, PyTree]:
    """The closed jaxpr and the shapes of the outputs."""
    with jax.default_matmul_precision("highest"):
        # The new lambda defeats JAX's own cache of traces.
        return jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*args)


def evaluate_precisely(jaxpr: Jaxpr, constants: list[Array], *args: Array) -> list[Array]:
    """The outputs of a jaxpr, with derivatives of any order in full precision."""
    return jax.core.eval_jaxpr(replace_equations(jaxpr, _guard), constants, *args)


def call_precisely(fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
    closed, outputs = trace_precisely(fn, *args)
    results = evaluate_precisely(closed.jaxpr, closed.consts, *jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(outputs), results)


def _guard(jaxpr: Jaxpr, equation: JaxprEqn) -> Any:
    """The equation that stands in for a call with a user's rule; None for any other."""
    if (kind := rule(equation)) not in ("jvp", "vjp"):
        return None
    own, inputs = alone(jaxpr, equation), [atom.aval for atom in equation.invars]
    fn = lambda *args: jax.core.eval_jaxpr(own, [], *args)
    (new,) = jax.make_jaxpr(with_rule(kind, fn, fn, len(inputs), call_precisely))(*inputs).eqns
    return equation.replace(primitive=new.primitive, params=new.params)


def with_rule(kind: str, value: Flat, fn: Flat, count: int, call: Callable[..., PyTree]) -> Flat:
    """`value` of `count` arrays, with the derivatives of `fn`, which are taken through `call`."""
    return _reverse(value, fn, count, call) if kind == "vjp" else _forward(value, fn, call)


def _of_moving(fn: Flat, args: Sequence[Array]) -> Callable[[dict[int, Array]], list[Array]]:
    """`fn` of the arguments that move, by position. A rule need not have a derivative in the others."""
    return lambda moving: fn(*(moving.get(i, arg) for i, arg in enumerate(args)))


def _forward(value: Flat, fn: Flat, call: Callable[..., PyTree]) -> Flat:
    def derivative(args: Sequence[Array], tangents: Sequence[Array]) -> PyTree:
        moves = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)}
        return call(partial(jax.jvp, _of_moving(fn, args)), [{i: args[i] for i in moves}], [moves])

    guarded = jax.custom_jvp(value)
    guarded.defjvp(derivative, symbolic_zeros=True)
    return guarded


def _reverse(value: Flat, fn: Flat, count: int, call: Callable[..., PyTree]) -> Flat:
    def ahead(*args: Any) -> PyTree:
        moving = {i: arg.value for i, arg in enumerate(args) if arg.perturbed}
        return call(partial(jax.vjp, _of_moving(fn, [arg.value for arg in args])), moving)

    def back(pull: Callable[..., PyTree], cotangents: list[Array]) -> PyTree:
        dense = [np.zeros(c.shape, c.dtype) if isinstance(c, SymbolicZero) else c for c in cotangents]
        (pulled,) = call(lambda pull, dense: pull(dense), pull, dense)
        return tuple(map(pulled.get, range(count)))

    guarded = jax.custom_vjp(value)
    guarded.defvjp(ahead, back, symbolic_zeros=True)
    return guarded
