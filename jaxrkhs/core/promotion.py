"""A traced program, run with float64 in place of each float32.

So one traced copy of a user's function serves both the model, which has the caller's precision, and the
solver. It also covers a function that names float32 itself.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Literal

from .aliases import PyTree
from .arrays import in_precision
from .jaxprs import Traced, alone, called_program, inner_programs, opened, rule
from .precision import trace_precisely, with_rule

_WIDER = {np.dtype(np.float32): np.dtype(np.float64), np.dtype(np.complex64): np.dtype(np.complex128)}
# These read bits, leave XLA or choose their own precision, so they keep their own types.
_OPAQUE = (
    *("bitcast", "callback", "call_exported", "custom_vmap", "ffi", "nextafter", "random", "rng"),
    *("in_float64", "_digits"),
)


def has_float32(jaxpr: Traced) -> bool:
    atoms = [*jaxpr.constvars, *jaxpr.invars, *(atom for own in jaxpr.eqns for atom in own.outvars)]
    inner = (opened(part) for equation in jaxpr.eqns for part in inner_programs(equation))
    return any(getattr(atom.aval, "dtype", None) in _WIDER for atom in atoms) or any(map(has_float32, inner))


def evaluate_promoted(jaxpr: Traced, constants: list[Array], *args: Array) -> list[Array]:
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *args], strict=True))

    def read(atom: Any) -> Array:
        dtype = _WIDER.get(atom.aval.dtype, atom.aval.dtype)
        if isinstance(atom, Literal):
            return np.asarray(atom.val, dtype)  # type: ignore[return-value]
        return _as(known[atom], dtype)

    for equation in jaxpr.eqns:
        results = _apply(jaxpr, equation, list(map(read, equation.invars)))
        known.update(zip(equation.outvars, results, strict=True))
    return [jnp.asarray(read(atom)) for atom in jaxpr.outvars]


def _as(value: Array, dtype: Any) -> Array:
    return value if getattr(value, "dtype", None) == dtype else jax.lax.convert_element_type(value, dtype)


def _run(program: Traced, *args: Array) -> list[Array]:
    return evaluate_promoted(opened(program), list(getattr(program, "consts", ())), *args)


def _apply(jaxpr: Traced, equation: JaxprEqn, args: list[Array]) -> list[Array]:
    avals: list[Any] = [atom.aval for atom in equation.invars]

    def as_traced(*args: Array) -> list[Array]:
        given = [_as(arg, aval.dtype) for arg, aval in zip(args, avals, strict=True)]
        # A rule that is traced only now must see the precision that its function saw.
        narrow = all(aval.dtype not in _WIDER.values() for aval in avals)
        with in_precision(np.float32 if narrow and rule(equation) else np.float64):
            return jax.core.eval_jaxpr(alone(jaxpr, equation), [], *given)

    if any(word in equation.primitive.name for word in _OPAQUE):
        return as_traced(*args)
    if called := called_program(equation):
        if not (kind := rule(equation)):
            return _run(called, *args)
        # JAX traces a rule only when a derivative is taken, so it has to be promoted then.
        widely = lambda *args: [_as(v, _WIDER.get(v.dtype, v.dtype)) for v in as_traced(*args)]
        return with_rule(kind, partial(_run, called), widely, len(args), _call_promoted)(*args)
    parts, structure = jax.tree.flatten(equation.params)
    own = equation.replace(params=jax.tree.unflatten(structure, list(map(_promoted_parameter, parts))))
    return jax.core.eval_jaxpr(alone(jaxpr, own), [], *args)


def _promoted_parameter(value: Any) -> Any:
    if not hasattr(value, "eqns"):
        return _WIDER.get(value, value) if isinstance(value, np.dtype) else value
    avals = [atom.aval for atom in opened(value).invars]
    specs = [jax.ShapeDtypeStruct(aval.shape, _WIDER.get(aval.dtype, aval.dtype)) for aval in avals]
    closed = jax.make_jaxpr(partial(_run, value))(*specs)
    return closed if hasattr(value, "consts") else closed.jaxpr


def _call_promoted(fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
    closed, outputs = trace_precisely(fn, *args)
    return jax.tree.unflatten(jax.tree.structure(outputs), _run(closed, *jax.tree.leaves(args)))
