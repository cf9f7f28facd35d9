"""Users' functions as values.

A jit cache keyed on a function's identity returns a stale program after the user changes a variable
that the function reads. So every call traces the function afresh and keys on the traced program.
"""

import hashlib
import pickle
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal

from .arrays import PyTree, is_traced, show_shapes, to_device
from .module import Module


class Program:
    """A traced function, equal to any other that computes the same thing from the same constants."""

    def __init__(self, jaxpr: Any, constants: list[Array], inputs: PyTree, outputs: PyTree) -> None:
        self.inputs = inputs
        self._outputs = jax.tree.structure(outputs)
        self._jaxpr = jaxpr
        # Integer constants stay here, since as leaves they would make jax.grad refuse the whole kernel.
        self._fixed = [None if _is_leaf(c) else c for c in constants]
        # The lowered text holds the constants of nested calls, which the jaxpr's text leaves out;
        # the jaxpr's text names callbacks and custom derivative rules.
        run = jax.jit(lambda constants, inputs: self(constants, *inputs), keep_unused=True)
        text = run.lower([_spec(c) for c in constants if _is_leaf(c)], inputs).as_text() + str(jaxpr)
        fixed = tuple(np.asarray(_raw(c)).tobytes() for c in self._fixed if c is not None)
        self._key = hashlib.sha256(text.encode()).digest(), fixed, jax.tree.structure(inputs), self._outputs

    def __call__(self, constants: list[Array], *args: PyTree) -> PyTree:
        if show_shapes(args) != show_shapes(self.inputs):
            raise ValueError(
                "The kernel of a Solution or a Function is tied to the shape of its own points, and these "
                "have another shape. Use the kernel that you passed to fit."
            )
        leaves = jax.tree.map(lambda arg, spec: arg.astype(spec.dtype), args, self.inputs)
        given = iter(constants)
        merged = [next(given) if fixed is None else fixed for fixed in self._fixed]
        results = jax.core.eval_jaxpr(self._jaxpr, merged, *jax.tree.leaves(leaves))
        return jax.tree.unflatten(self._outputs, results)

    def __deepcopy__(self, memo: Any) -> "Program":
        return self

    def __reduce__(self) -> Any:
        raise pickle.PicklingError(
            "This model holds a traced copy of your own kernel, penalty or loss function, which cannot be "
            "pickled. Use rk.save(path, solution) and rk.load, or built-in kernels and penalties."
        )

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
    constants = [c if isinstance(c, jax.Array) else to_device(c, jnp.result_type(c)) for c in closed.consts]
    return Captured(
        Program(_detach(closed.jaxpr), constants, inputs, outputs), list(filter(_is_leaf, constants))
    )


def _is_leaf(constant: Array) -> bool:
    return eqx.is_inexact_array(constant) or is_traced(constant)


def _raw(constant: Array) -> Array:
    return jax.random.key_data(constant) if jnp.issubdtype(constant.dtype, jax.dtypes.prng_key) else constant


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
