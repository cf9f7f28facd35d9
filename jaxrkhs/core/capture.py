"""Users' functions as values.

A jit cache keyed on a function's identity returns a stale program after the user changes a variable
that the function reads. So every call traces the function afresh and keys on the traced program.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array
from jax.extend.core import Literal

from .arrays import PyTree, show_shapes
from .module import Module


class Program:
    """A traced function, equal to any other that computes the same thing from the same constants."""

    def __init__(self, jaxpr: Any, constants: list[Array], inputs: PyTree, outputs: PyTree) -> None:
        self.inputs = inputs
        self._outputs = jax.tree.structure(outputs)
        self._jaxpr = jaxpr
        # The lowered text holds the constants of nested calls, which the jaxpr's text leaves out;
        # the jaxpr's text names callbacks and custom derivative rules.
        run = jax.jit(lambda constants, inputs: self(constants, *inputs), keep_unused=True)
        text = run.lower(jax.tree.map(_spec, constants), inputs).as_text() + str(jaxpr)
        self._key = hashlib.sha256(text.encode()).digest(), jax.tree.structure(inputs), self._outputs

    def __call__(self, constants: list[Array], *args: PyTree) -> PyTree:
        if show_shapes(args) != show_shapes(self.inputs):
            raise ValueError(
                f"This function was recorded for inputs of shape {show_shapes(self.inputs)} and got "
                f"{show_shapes(args)}. For data of another shape, use the kernel that you passed to fit."
            )
        leaves = jax.tree.map(lambda arg, spec: arg.astype(spec.dtype), args, self.inputs)
        results = jax.core.eval_jaxpr(self._jaxpr, constants, *jax.tree.leaves(leaves))
        return jax.tree.unflatten(self._outputs, results)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key


class Captured(Module):
    """A function together with the values that it read when it was traced."""

    program: Program = eqx.field(static=True, repr=False)
    constants: list[Array] = eqx.field(repr=False, metadata={"fixed": True})

    def __call__(self, *args: PyTree) -> PyTree:
        return self.program(self.constants, *args)


def capture(fn: Callable[..., PyTree], *examples: PyTree) -> Captured:
    """Trace `fn` on arguments shaped like `examples`, with every matrix product in full precision."""
    inputs = jax.tree.map(_spec, examples)
    with jax.default_matmul_precision("highest"):
        # The new lambda defeats JAX's own cache of traces.
        closed, outputs = jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*inputs)
    constants = [c if isinstance(c, jax.Array) else jax.device_put(np.array(c)) for c in closed.consts]
    return Captured(Program(_detach(closed.jaxpr), constants, inputs, outputs), constants)


def _detach(jaxpr: Any) -> Any:
    """Copy the 0-d NumPy arrays in a jaxpr.

    They may share memory with the user's. And while one of them lives, JAX reuses it in place of
    the user's array, even after that has been changed in place.
    """

    def copy(atom: Any) -> Any:
        shared = isinstance(atom, Literal) and not getattr(atom.aval, "weak_type", False)
        return Literal(np.array(atom.val, atom.aval.dtype)[()], atom.aval) if shared else atom

    equations = [equation.replace(invars=list(map(copy, equation.invars))) for equation in jaxpr.eqns]
    return jaxpr.replace(eqns=equations, outvars=list(map(copy, jaxpr.outvars)))


def _spec(leaf: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)


class UserFunction(Module):
    """A function or network whose float arrays are leaves, and whose other parts are static."""

    weights: PyTree = eqx.field(metadata={"inline": True})
    captured: Captured | None
    skeleton: Callable[..., PyTree] | None = eqx.field(static=True)
    name: str = eqx.field(static=True)

    @classmethod
    def wrap(cls, fn: Callable[..., PyTree], role: str) -> "UserFunction":
        if not callable(fn):
            raise TypeError(f"{role} is {fn!r}. It must be a function.")
        weights, rest = eqx.partition(fn, eqx.is_inexact_array)
        return cls(weights, None, lambda weights, *a, **k: eqx.combine(weights, rest)(*a, **k), role)

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        if self.captured is not None:
            return self.captured(jax.tree.leaves(self.weights), args, kwargs)
        assert self.skeleton is not None
        with jax.default_matmul_precision("highest"):
            return self.skeleton(self.weights, *args, **kwargs)

    def frozen(self, *args: PyTree, **kwargs: PyTree) -> "UserFunction":
        """The same function, cut off from later changes to the variables that it reads."""
        skeleton = self.skeleton
        if skeleton is None:
            return self
        leaves, structure = jax.tree.flatten(self.weights)
        with explain_tracing(self.name):
            captured = capture(
                lambda w, a, k: skeleton(jax.tree.unflatten(structure, w), *a, **k), leaves, args, kwargs
            )
        return UserFunction(self.weights, captured, None, self.name)

    def __repr__(self) -> str:
        return "<function>" if self.weights is None else f"<{type(self.weights).__name__}>"


@contextmanager
def explain_tracing(name: str) -> Iterator[None]:
    """Turn JAX's tracer errors into advice on the user's function."""
    try:
        yield
    except (
        jax.errors.ConcretizationTypeError,
        jax.errors.TracerArrayConversionError,
        jax.errors.TracerIntegerConversionError,
    ) as error:
        raise TypeError(
            f"{name} uses Python or NumPy on a value that JAX must trace. Write it with jax.numpy: "
            "jnp.maximum(a, b) for max(a, b), jnp.where(c, a, b) for if and else, "
            "jnp.exp for np.exp or math.exp, and jnp.asarray(table)[i] for table[i]."
        ) from error
