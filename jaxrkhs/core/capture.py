"""Users' functions as values.

A jit cache keyed on a function's identity returns a stale program after the user changes a variable
that the function reads. So every call traces the function afresh and keys on the traced program.
"""

import functools
import pickle
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, Literal

from .aliases import PyTree
from .arrays import show_shapes, to_device, working_dtype
from .dtypes import callers_dtype
from .jaxprs import Atom, calls_back, content, form, lift, literals, replace_literals, rules
from .module import Module
from .precision import evaluate_precisely, trace_precisely
from .promotion import evaluate_promoted, has_float32
from .tracing import is_traced


class Program:
    """A traced function, equal to any other that computes the same thing from the same constants."""

    def __init__(self, jaxpr: Jaxpr, constants: list[Array], inputs: PyTree, outputs: PyTree) -> None:
        self.inputs = inputs
        # Equal programs may differ in what these rules read, and so in their derivatives.
        self.rules = rules(jaxpr)
        self.calls_back = calls_back(jaxpr)
        self._outputs = jax.tree.structure(outputs)
        evaluate = evaluate_precisely if self.rules - {"jax"} else jax.core.eval_jaxpr
        # A user who works in float64 means any float32 that they write.
        self._promotes = callers_dtype() == np.float32 and has_float32(jaxpr)
        # As a call, it is batched and lowered once, however often a program uses it.
        self._run = jax.jit(lambda constants, *args: evaluate(jaxpr, constants, *args))
        self._run_promoted = jax.jit(lambda constants, *args: evaluate_promoted(jaxpr, constants, *args))
        self._dtypes = [c.dtype for c in constants]
        # Integer constants stay here, since as leaves they would make jax.grad refuse the whole kernel.
        self._fixed = [None if _is_leaf(c) else c for c in constants]
        fixed = tuple(None if c is None else content(c) for c in self._fixed)
        self._key = _interned(form(jaxpr)), fixed, jax.tree.structure(inputs), self._outputs, self._promotes
        self._hash = hash(self._key)

    def __call__(self, constants: list[Array], *args: PyTree) -> PyTree:
        if show_shapes(args) != show_shapes(self.inputs):
            raise ValueError(
                "The kernel of a Solution or a Function is tied to the shape of its own points, and these "
                "have another shape. Use the kernel that you passed to fit."
            )
        given = iter(constants)
        merged = [next(given) if fixed is None else fixed for fixed in self._fixed]
        if self._promotes and working_dtype() == np.float64:
            return jax.tree.unflatten(self._outputs, self._run_promoted(merged, *jax.tree.leaves(args)))
        leaves = jax.tree.map(lambda arg, spec: arg.astype(spec.dtype), args, self.inputs)
        merged = [c if c.dtype == t else c.astype(t) for c, t in zip(merged, self._dtypes, strict=True)]
        return jax.tree.unflatten(self._outputs, self._run(merged, *jax.tree.leaves(leaves)))

    def require_own(self, constants: list[Array]) -> None:
        """Raise if these, which a pickle held beside the program, may not be what it reads."""

    def __deepcopy__(self, memo: object) -> "Program":
        return self

    def __reduce__(self) -> Any:
        raise pickle.PicklingError(
            "This model holds a traced copy of your own kernel, penalty or loss function, which cannot be "
            "pickled. Use rk.save(path, solution) and rk.load, or built-in kernels and penalties."
        )

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key


@functools.lru_cache(64)
def _interned(value: Hashable) -> Hashable:
    """One object for equal values. Every compiled call compares its program, and identity is quickest."""
    return value


class Captured(Module):
    """A function together with the values that it read when it was traced."""

    program: Program = eqx.field(static=True, repr=False)
    constants: list[Array] = eqx.field(repr=False, metadata={"fixed": True})

    def __call__(self, *args: PyTree) -> PyTree:
        return self.program(self.constants, *args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state["program"].require_own(state["constants"])
        vars(self).update(state)


def capture(fn: Callable[..., PyTree], *examples: PyTree) -> Captured:
    """Trace `fn` on arguments shaped like `examples`, with every matrix product in full precision."""
    jaxpr, constants, inputs, outputs = _trace(fn, examples)
    return Captured(Program(jaxpr, constants, inputs, outputs), list(filter(_is_leaf, constants)))


def with_numbers_as_data(fn: Callable[..., Array], *examples: PyTree) -> Callable[..., Array]:
    """`fn`, reading its Python numbers from an array. Captured, it is then one program whatever they are."""
    jaxpr, constants, *_ = _trace(fn, examples)
    # A known exponent lets the compiler turn a power into a product or a root, which is ten times as fast.
    exponents = {id(equation.invars[1]) for equation in jaxpr.eqns if equation.primitive.name == "pow"}
    chosen = lambda atom: id(atom) not in exponents and _is_number(atom)
    atoms, lifted = list(filter(chosen, literals(jaxpr))), lift(jaxpr, chosen)
    numbers = to_device([np.asarray(atom.val, atom.aval.dtype) for atom in atoms])

    def call(*args: PyTree) -> Array:
        given = [v.astype(atom.aval.dtype) for v, atom in zip(jnp.unstack(numbers), atoms, strict=True)]
        return jax.core.eval_jaxpr(lifted, [*given, *constants], *jax.tree.leaves(args))[0]

    return call if atoms else fn


def _is_number(atom: Atom) -> bool:
    """Whether the literal is a real number, or a Python integer that float32 holds."""
    if atom.aval.shape:
        return False
    whole = atom.aval.dtype.kind == "i" and atom.aval.weak_type
    return abs(int(atom.val)) <= 2**24 if whole else atom.aval.dtype.kind == "f"


def _trace(fn: Callable[..., PyTree], examples: PyTree) -> tuple[Any, list[Array], PyTree, PyTree]:
    """The jaxpr, its constants, and the shapes of its inputs and outputs."""
    inputs = jax.tree.map(_spec, examples)
    closed, outputs = trace_precisely(fn, *inputs)
    constants = [c if isinstance(c, jax.Array) else to_device(c, jnp.result_type(c)) for c in closed.consts]
    return replace_literals(closed.jaxpr, _detach), constants, inputs, outputs


def _is_leaf(constant: Array) -> bool:
    return eqx.is_inexact_array(constant) or is_traced(constant)


def _detach(atom: Atom) -> Any:
    """A copy of a literal that is a 0-d NumPy array.

    It may share memory with the user's. And while it lives, JAX reuses it in place of the user's array,
    even after that has been changed in place.
    """
    shared = not getattr(atom.aval, "weak_type", False)
    return Literal(np.array(atom.val, atom.aval.dtype)[()], atom.aval) if shared else atom


def _spec(leaf: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
