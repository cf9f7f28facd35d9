"""Traced programs: what they compute, apart from the numbers that are written in them."""

import operator
import os
from collections.abc import Callable, Hashable
from typing import Any, cast

import jax
import numpy as np
import optax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from .aliases import Tensor
from .tracing import eagerly, is_traced

Atom = Any  # A `Var` or a `Literal`.
Traced = Any  # A `Jaxpr`, or a closed one. Recent JAX has one class for both.
_LIBRARIES = [module.__path__[0] + os.sep for module in (jax, optax)]


def opened(program: Traced) -> Traced:
    return getattr(program, "jaxpr", program)


def form(program: Traced, values: bool = True) -> Hashable:
    """What a jaxpr computes, with or without the values of its constants. Nested ones always keep theirs."""
    jaxpr, numbers = opened(program), dict[Atom, int]()

    def name(atom: Atom) -> Hashable:
        shape, dtype, fixed = atom.aval.shape, atom.aval.dtype, isinstance(atom, Literal)
        own = (values and content(atom.val),) if fixed else numbers.setdefault(atom, len(numbers))
        return own, shape, dtype

    def step(equation: JaxprEqn) -> Hashable:
        custom = equation.primitive.name.startswith(("custom_jvp", "custom_vjp"))
        # A reduction holds its Python function beside the jaxpr of it.
        given = ((key, p) for key, p in equation.params.items() if key != "computation")
        parameters = ((key, (_rule if custom else parameter_form)(p)) for key, p in given)
        return equation.primitive, *map(name, [*equation.invars, *equation.outvars]), *parameters

    inputs = tuple(map(name, [*jaxpr.constvars, *jaxpr.invars]))
    constants = tuple(values and content(constant) for constant in getattr(program, "consts", ()))
    return inputs, constants, tuple(map(step, jaxpr.eqns)), tuple(map(name, jaxpr.outvars))


def parameter_form(value: object) -> Hashable:
    if hasattr(value, "eqns"):
        return form(value)
    if isinstance(value, tuple | list):
        return tuple(map(parameter_form, value))
    if isinstance(value, float | np.floating):
        return repr(value)  # NaN differs from itself.
    return value if isinstance(value, Hashable) else id(value)


def _rule(value: object) -> Hashable:
    """A custom derivative's rule is a new object at each trace, so it is known by its place in the source."""
    return source(value), hasattr(value, "eqns") and form(value)


def source(value: object) -> str | None:
    return getattr(getattr(opened(value), "debug_info", None), "func_src_info", None)


def rule(equation: JaxprEqn) -> str | None:
    """The equation's kind of custom derivative, if any: "vjp", "jvp", or "jax" for a library's jvp."""
    if equation.primitive.name.startswith("custom_vjp"):
        return "vjp"
    if not equation.primitive.name.startswith("custom_jvp"):
        return None
    sources = filter(None, map(source, jax.tree.leaves(list(equation.params.values()))))
    return "jax" if all(any(home in own for home in _LIBRARIES) for own in sources) else "jvp"


def value_of(atom: Atom, known: dict[Atom, Any]) -> Any:
    return np.asarray(atom.val, cast(Any, atom.aval).dtype) if isinstance(atom, Literal) else known[atom]


def inner_programs(equation: JaxprEqn) -> list[Traced]:
    return [part for part in jax.tree.leaves(list(equation.params.values())) if hasattr(part, "eqns")]


def called_program(equation: JaxprEqn) -> Traced:
    """The program that the equation runs once on its own operands; or None, if it does more."""
    calls = "jit", "closed_call", "core_call", "custom_jvp", "custom_vjp", "checkpoint", "remat"
    return inner_programs(equation)[0] if equation.primitive.name.startswith(calls) else None


def rules(jaxpr: Traced) -> set[str]:
    """Each kind of `rule` in a jaxpr, at any depth."""
    nested = (rules(part) for equation in jaxpr.eqns for part in inner_programs(equation))
    return set(filter(None, map(rule, jaxpr.eqns))).union(*nested)


def calls_back(jaxpr: Traced) -> bool:
    """Whether it runs Python code for its values, at any depth."""
    inner = (opened(part) for equation in jaxpr.eqns for part in inner_programs(equation))
    return any(own.primitive.name == "pure_callback" for own in jaxpr.eqns) or any(map(calls_back, inner))


def content(constant: Tensor) -> Hashable:
    """An array's bytes; or its identity, if it is traced."""
    if is_traced(constant):
        return id(constant)
    is_key = isinstance(constant, jax.Array) and jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key)
    return np.asarray(eagerly(jax.random.key_data)(constant) if is_key else constant).tobytes()


def literals(jaxpr: Jaxpr) -> list[Any]:
    """The numbers that are written in the jaxpr itself, in order."""
    atoms = [*(atom for equation in jaxpr.eqns for atom in equation.invars), *jaxpr.outvars]
    return [atom for atom in atoms if isinstance(atom, Literal)]


def replace_literals(jaxpr: Jaxpr, change: Callable[[Atom], Atom]) -> Any:
    """The jaxpr with change(literal) in place of each of its `literals`, and no values for its constants."""
    each = lambda atoms: [change(atom) if isinstance(atom, Literal) else atom for atom in atoms]
    equations = [equation.replace(invars=each(equation.invars)) for equation in jaxpr.eqns]
    # Recent JAX keeps the constants' values in the jaxpr, unless constvars is replaced.
    return jaxpr.replace(constvars=jaxpr.constvars, eqns=equations, outvars=each(jaxpr.outvars))


def lift(jaxpr: Jaxpr, chosen: Callable[[Atom], bool] = lambda _: True) -> Any:
    """The jaxpr with the chosen `literals` as constants, ahead of its own."""
    lifted = []

    def variable(atom: Atom) -> Any:
        if chosen(atom):
            lifted.append(atom := Var(atom.aval))
        return atom

    changed = replace_literals(jaxpr, variable)
    return changed.replace(constvars=[*lifted, *changed.constvars])


def replace_equations(program: Traced, change: Callable[[Jaxpr, JaxprEqn], JaxprEqn | None]) -> Any:
    """The jaxpr with change(its jaxpr, equation) in place of each equation, at any depth, unless it is None.

    What has no change stays the same object, so that JAX's caches still know it.
    """
    jaxpr = opened(program)

    def within(equation: JaxprEqn) -> Any:
        parts, structure = jax.tree.flatten(equation.params)
        new = [replace_equations(part, change) if hasattr(part, "eqns") else part for part in parts]
        same = all(map(operator.is_, new, parts))
        return equation if same else equation.replace(params=jax.tree.unflatten(structure, new))

    equations = [change(jaxpr, equation) or within(equation) for equation in jaxpr.eqns]
    if all(map(operator.is_, equations, jaxpr.eqns)):
        return program
    changed = jaxpr.replace(eqns=equations)
    return changed if jaxpr is program else program.replace(jaxpr=changed)


def alone(jaxpr: Jaxpr, equation: Any) -> Any:
    """One of the jaxpr's equations, as a jaxpr with the same inputs and outputs."""
    inputs, outputs = ([Var(atom.aval) for atom in atoms] for atoms in (equation.invars, equation.outvars))
    own = equation.replace(invars=inputs, outvars=outputs)
    return jaxpr.replace(constvars=[], invars=inputs, outvars=outputs, eqns=[own], effects=equation.effects)
