"""Users' functions as pytrees, the types that they are called with, and advice when tracing them fails."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import Array

from .aliases import PyTree
from .arrays import working_dtype
from .capture import Captured
from .module import Module
from .named import Columns, call_on_rows
from .retracing import capture_for_keeps, snapshot


class _Skeleton:
    """A function without its float arrays. Two are equal if they have the very same parts."""

    def __init__(self, rest: PyTree) -> None:
        self._rest = rest

    def __call__(self, weights: PyTree, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return eqx.combine(weights, self._rest)(*args, **kwargs)

    def snapshot(self) -> "_Skeleton":
        return _Skeleton(jax.tree.map(snapshot, self._rest))

    def _key(self) -> Any:
        leaves, structure = jax.tree.flatten(self._rest)
        return structure, tuple(map(id, leaves))

    def __hash__(self) -> int:
        return hash(self._key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Skeleton) and self._key() == other._key()


class UserFunction(Module):
    """A function or network whose float arrays are leaves, and whose other parts are static."""

    weights: PyTree = eqx.field(metadata={"inline": True})
    captured: Captured | None
    skeleton: _Skeleton | None = eqx.field(static=True)
    name: str = eqx.field(static=True)

    @classmethod
    def wrap(cls, fn: Callable[..., PyTree], role: str) -> "UserFunction":
        if isinstance(fn, cls):
            return fn
        if not callable(fn):
            raise TypeError(f"{role} is {fn!r}. It must be a function.")
        weights, rest = eqx.partition(fn, eqx.is_inexact_array)
        return cls(weights, None, _Skeleton(rest), role)

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        if self.captured is not None:
            return self.captured(jax.tree.leaves(self.weights), args, kwargs)
        assert self.skeleton is not None
        with jax.default_matmul_precision("highest"):
            return self.skeleton(self.weights, *args, **kwargs)

    def frozen(self, columns: Columns, /, *args: PyTree, **kwargs: PyTree) -> "UserFunction":
        """The same function of the rows `args`, cut off from later changes to the variables that it reads."""
        if self.skeleton is None:
            return self
        fn = partial(_apply, self.skeleton.snapshot(), outline(self.weights), columns)
        with explain_tracing(self.name):
            captured = capture_for_keeps(fn, jax.tree.leaves(self.weights), args, kwargs)
        return UserFunction(self.weights, captured, None, self.name)

    def _holds_code(self) -> bool:
        return True

    def __repr__(self) -> str:
        return "<function>" if self.weights is None else f"<{type(self.weights).__name__}>"


def _apply(
    skeleton: _Skeleton, like: PyTree, columns: Columns, leaves: list[Array], rows: PyTree, kwargs: PyTree
) -> PyTree:
    return call_on_rows(partial(skeleton, filled(like, leaves)), columns, *rows, **kwargs)


def outline(tree: PyTree) -> PyTree:
    """The tree with 0 for each leaf. Unlike its `PyTreeDef`, this survives pickling."""
    return jax.tree.map(lambda _: 0, tree)


def filled(like: PyTree, leaves: list[Any]) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def with_fewest_integers(trace: Callable[[PyTree], object], rows: PyTree) -> tuple[Any, PyTree]:
    """`trace` of the shapes and dtypes of one row; and those dtypes.

    Each field becomes floats, which cannot wrap round, unless the traced function refuses that, as it
    does if it indexes with the field or takes its bits.
    """
    leaves = jax.tree.leaves(rows)
    whole = [i for i, leaf in enumerate(leaves) if leaf.dtype.kind != "f"]

    def attempt(kept: list[int]) -> tuple[Any, PyTree]:
        own = [np.dtype(jax.dtypes.canonicalize_dtype(leaf.dtype)) for leaf in leaves]
        dtypes = filled(rows, [t if i in kept else working_dtype() for i, t in enumerate(own)])
        row = jax.tree.map(lambda leaf, t: jax.ShapeDtypeStruct(leaf.shape[1:], t), rows, dtypes)
        return trace(row), dtypes

    try:
        return attempt([])
    except (TypeError, IndexError):
        if not whole:
            raise
    found = attempt(whole)
    for i in whole.copy():
        with suppress(TypeError, IndexError):
            found = attempt([j for j in whole if j != i])
            whole.remove(i)
    return found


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


def require_instance(value: object, name: str, arguments: str = "") -> None:
    if isinstance(value, type):
        raise TypeError(
            f"{name} is the class {value.__name__}. Pass an instance: {value.__name__}({arguments})."
        )
