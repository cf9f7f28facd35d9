"""Kernels that users supply: a function of one pair, or a finished matrix."""

import abc
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import Batch, Numbers, PyTree, row_spec, show, show_shapes, to_device, working_dtype
from ..core.capture import Captured, Program
from ..core.checks import as_numeric, as_parameter, first_bad_row, require_finite, warn_if_underflowed
from ..core.named import Columns, call_on_rows
from ..core.retracing import capture_for_keeps
from ..core.userfunction import UserFunction, explain_tracing, filled, outline, require_instance
from ..reading.forms import read_form
from ..reading.graph import by_shapes
from .base import Kernel, Skip, flatten
from .evaluator import Evaluator


def _one_number(result: Numbers, x: PyTree) -> Array:
    value = jnp.asarray(result)
    if value.size != 1 or jnp.iscomplexobj(value):
        raise ValueError(
            f"kernel returned {value.dtype} of shape {value.shape} for one pair of points of shape "
            f"{show_shapes(x)}. It must return one real number; sum over the features."
        )
    return value.reshape(()).astype(float)


class _Written(Kernel):
    """A kernel in a user's code. Once frozen, its `Evaluator` gives it the built-in kernels' paths."""

    @abc.abstractmethod
    def _as_written(self, x: PyTree, z: PyTree) -> Array: ...

    @abc.abstractmethod
    def _frozen(self) -> tuple[Program, PyTree] | None:
        """The program, and the shapes of a point."""

    def evaluate(self, x: PyTree, z: PyTree) -> Array:
        evaluator = self._evaluator(x, z)
        return evaluator.evaluate(jax.tree.leaves(self), x, z) if evaluator else self._as_written(x, z)

    def _evaluator(self, *points: PyTree) -> Evaluator | None:
        """None for points of other shapes too, which the program itself refuses."""
        if (frozen := self._frozen()) is None:
            return None
        program, point = frozen
        # Equal programs would share an evaluator, though their rules and callbacks may differ.
        if program.rules - {"jax"} or program.calls_back:
            return None
        if any(show_shapes(own) != show_shapes(point) for own in points):
            return None
        working = lambda leaf: leaf.update(dtype=working_dtype()) if leaf.dtype.kind == "f" else leaf
        return _read(self, jax.tree.map(working, point))

    def _proven(self) -> bool:
        return False

    def _symmetric(self) -> bool:
        return bool((evaluator := self._evaluator()) and evaluator.form.symmetric)

    def _stationary(self) -> bool:
        return bool((evaluator := self._evaluator()) and evaluator.form.stationary)

    def _features(self, X: PyTree, reference: PyTree) -> PyTree:
        if evaluator := self._evaluator(row_spec(X)):
            return evaluator.features(jax.tree.leaves(self), X, reference)
        if self._evaluator():
            jax.vmap(self._as_written)(X, X)  # It raises.
        return X

    def _matrix(self, A: PyTree, B: PyTree, careful: bool) -> Array:
        if evaluator := self._evaluator():
            return evaluator.matrix(jax.tree.leaves(self), A, B, careful)
        return super()._matrix(A, B, careful)

    def _cancels(self, A: PyTree, B: PyTree, skip: Skip) -> Array | None:
        return evaluator.cancels(A, B, skip) if (evaluator := self._evaluator()) else None

    def _width(self, features: PyTree) -> int:
        return evaluator.form.width if (evaluator := self._evaluator()) else super()._width(features)


@by_shapes
def _read(kernel: _Written, point: PyTree) -> Evaluator | None:
    form = read_form(type(kernel)._as_written, kernel, point)
    return Evaluator(form) if form else None


class UserKernel(_Written):
    """k(x, z) = fn(x, z, **params). Each parameter is also an attribute."""

    fn: UserFunction
    positive: dict[str, Array] = eqx.field(metadata={"sign": "positive", "inline": True})
    free: dict[str, PyTree] = eqx.field(metadata={"inline": True})

    def _as_written(self, x: PyTree, z: PyTree) -> Array:
        return _one_number(self.fn(x, z, **self.positive, **self.free), x)

    def _frozen(self) -> tuple[Program, PyTree] | None:
        captured = self.fn.captured
        return None if captured is None else (captured.program, captured.program.inputs[1][0])

    def __getattr__(self, name: str) -> Any:
        for group in ("positive", "free"):
            if name in (params := self.__dict__.get(group, {})):
                return params[name]
        raise AttributeError(f"This kernel has no parameter {name!r}.")

    def __repr__(self) -> str:
        params = (f", {name}={show(value)}" for name, value in (self.positive | self.free).items())
        return f"kernel({self.fn!r}{''.join(params)})"

    def _bind(self, point: PyTree, columns: Columns) -> Kernel:
        fn = self.fn.frozen(columns, point, point, **self.positive, **self.free)
        return UserKernel(fn, self.positive, self.free)


def kernel(fn: Callable[..., Numbers], positive: Iterable[str] = (), **params: Numbers) -> Kernel:
    """The kernel `fn(x, z, **params)`.

    The `params` are learnable leaves, and those named in `positive` stay positive under `unconstrain`.
    """
    names = [positive] if isinstance(positive, str) else list(positive)
    if unknown := set(names) - set(params):
        raise ValueError(f"positive names {sorted(unknown)}, but the parameters are {sorted(params)}.")
    if taken := [name for name in params if name == "free" or hasattr(UserKernel, name)]:
        raise ValueError(f"The parameter name {taken[0]!r} is an attribute of every kernel. Rename it.")
    sign = lambda name: "positive" if name in names else "finite"
    values = {name: as_parameter(value, name, sign=sign(name), vector=True) for name, value in params.items()}
    constrained = {name: values.pop(name) for name in set(names)}
    return UserKernel(UserFunction.wrap(fn, "kernel"), constrained, values)


def as_kernel(candidate: object) -> Kernel:
    if isinstance(candidate, Kernel):
        return candidate
    require_instance(candidate, "kernel")
    if not callable(candidate):
        raise TypeError(
            f"kernel is of type {type(candidate).__name__}. Pass a kernel such as rk.RBF(1.0), a function "
            "k(x, z) of one pair of points, or rk.Precomputed(K) for a matrix."
        )
    return kernel(candidate)


def _evaluate(like: Kernel, columns: Columns, leaves: list[Array], x: PyTree, z: PyTree) -> Array:
    return _one_number(call_on_rows(filled(like, leaves).evaluate, columns, x, z), x)


class Subclassed(_Written):
    """An instance of a user's subclass, with its `evaluate` frozen. It has the instance's attributes."""

    instance: Kernel = eqx.field(metadata={"inline": True})
    captured: Captured

    def __init__(self, instance: Kernel, point: PyTree, columns: Columns) -> None:
        evaluate = partial(_evaluate, outline(instance), columns)
        self.instance = jax.tree.map(jnp.asarray, instance)
        with explain_tracing("kernel"):
            self.captured = capture_for_keeps(evaluate, jax.tree.leaves(self.instance), point, point)

    def _as_written(self, x: PyTree, z: PyTree) -> Array:
        return self.captured(jax.tree.leaves(self.instance), x, z)

    def _frozen(self) -> tuple[Program, PyTree]:
        return self.captured.program, self.captured.program.inputs[1]

    def encode(self, X: Batch) -> Any:
        return self.instance.encode(X)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "instance" not in self.__dict__:
            raise AttributeError(name)
        return getattr(self.instance, name)

    def __repr__(self) -> str:
        return repr(self.instance)

    def _encodes(self) -> bool:
        return self.instance._encodes()


class Precomputed(Kernel):
    """k(i, j) = K[i, j]. The inputs are row numbers, and K is not a parameter."""

    K: Array = eqx.field(metadata={"fixed": True})

    def __init__(self, K: Batch) -> None:
        matrix = as_numeric(K, "K")
        if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
            raise ValueError(
                f"K has shape {matrix.shape}. Pass one square matrix over all the points, test points "
                "included, and select from it by row number."
            )
        require_finite(matrix, "K")
        warn_if_underflowed(matrix.diagonal(), "The diagonal of K")
        self.K = to_device(K if isinstance(K, jax.Array) else matrix)

    def evaluate(self, x: PyTree, z: PyTree) -> Array:
        numbers = (flatten(point)[0] for point in (x, z))
        i, j = (jnp.where(number % 1 == 0, number, -1).astype(jnp.int32) for number in numbers)
        # Traced row numbers cannot be checked, so invalid ones give NaN instead of the nearest row.
        return self.K.at[i, j].get(mode="fill", fill_value=np.nan, wrap_negative_indices=False)

    def _proven(self) -> bool:
        return False

    def _symmetric(self) -> bool:
        return False

    def _bind(self, point: PyTree, columns: Columns) -> Kernel:
        if sum(leaf.size for leaf in jax.tree.leaves(point)) != 1:
            raise ValueError(
                f"Precomputed takes one row number for each point, but the points have shape "
                f"{show_shapes(point)}. Pass row numbers such as np.arange({len(self.K)})."
            )
        return self

    def _check(self, X: PyTree, name: str) -> None:
        (rows,) = jax.tree.leaves(X)
        if rows.dtype == bool:
            raise ValueError(f"{name} is a mask, but Precomputed takes row numbers. Use np.flatnonzero.")
        if (row := first_bad_row((rows < 0) | (rows >= len(self.K)) | (rows % 1 != 0))) is not None:
            raise ValueError(
                f"{name} has {rows[row].item()} in row {row}, but Precomputed takes whole row numbers "
                f"from 0 to {len(self.K) - 1}."
            )
