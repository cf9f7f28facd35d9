"""What a user can add to a fit: further terms of the objective, and constraints."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import Batch, Numbers, PyTree
from ..objectives.losses import LossLike

Observe = Callable[[Callable[[Any], Array], Any], Any]  # observe(f, x), linear in f.


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """Adds `scale` times its own weighted mean loss to J. The other fields are as in `fit`."""

    X: Batch
    y: Batch
    _: dataclasses.KW_ONLY
    loss: LossLike
    observe: Observe | None = None
    weights: Batch = None
    scale: Numbers = 1.0


@dataclasses.dataclass(frozen=True, eq=False)
class Constraint:
    """low ≤ observe(f, x) ≤ high at each row x of X. By default that is f(x).

    A bound is a number, one for each row, or one for each number that the rows observe. None is no bound.
    """

    X: Batch
    _: dataclasses.KW_ONLY
    observe: Observe | None = None
    low: Numbers | None = None
    high: Numbers | None = None


class Shortcut(Constraint):
    """With one input, it holds from the least of X to the greatest, and not only at those points."""

    _order: ClassVar[int] = 0  # Of the derivative that it observes.

    def _read(self, outputs: Array) -> Array:
        """What it observes, from that derivative of each output at some points."""
        return outputs


class Between(Shortcut):
    """low ≤ f(x) ≤ high."""

    def __init__(self, X: Batch, low: Numbers | None, high: Numbers | None) -> None:
        super().__init__(X, low=low, high=high)


class Increasing(Shortcut):
    """The slope of f along one column, given by its position or its name, is at least 0."""

    _order = 1

    def __init__(self, X: Batch, column: int | str = 0) -> None:
        super().__init__(X, observe=partial(_along, column, self._order), low=0)


class Decreasing(Shortcut):
    """The slope of f along one column is at most 0."""

    _order = 1

    def __init__(self, X: Batch, column: int | str = 0) -> None:
        super().__init__(X, observe=partial(_along, column, self._order), high=0)


class Convex(Shortcut):
    """The second derivative of f along one column is at least 0."""

    _order = 2

    def __init__(self, X: Batch, column: int | str = 0) -> None:
        super().__init__(X, observe=partial(_along, column, self._order), low=0)


class Concave(Shortcut):
    """The second derivative of f along one column is at most 0."""

    _order = 2

    def __init__(self, X: Batch, column: int | str = 0) -> None:
        super().__init__(X, observe=partial(_along, column, self._order), high=0)


class Ordered(Shortcut):
    """No output is below the one before it, so that quantiles do not cross."""

    def __init__(self, X: Batch) -> None:
        super().__init__(X, observe=_steps, low=0)

    def _read(self, outputs: Array) -> Array:
        return outputs[:, 1:] - outputs[:, :-1]


def _steps(f: Callable[[PyTree], Array], x: PyTree) -> Array:
    if (values := f(x)).size < 2:
        raise ValueError("Ordered compares the outputs of f, and it has only one. Pass outputs=c to fit.")
    return jnp.diff(values)


class NoSuchField(ValueError):
    """A shortcut names a column that the points lack."""


def _along(column: int | str, order: int, f: Callable[[PyTree], Array], x: PyTree) -> Array:
    def moved(t: Array) -> PyTree:
        if isinstance(x, dict):
            if column not in x:
                raise NoSuchField(f"column is {column!r}, but each point has the fields {list(x)}. Name one.")
            return {**x, column: x[column] + t}
        count = len(x) if isinstance(x, tuple) else jnp.size(x)
        if not isinstance(column, int | np.integer) or not -count <= column < count:
            raise IndexError(
                f"column is {column!r}, but each point has {count} numbers. Pass a position from 0 to "
                f"{count - 1}; or a name, if X is a table or a dict."
            )
        if isinstance(x, tuple):
            return tuple(field + t * (i == column % count) for i, field in enumerate(x))
        return x + t * (np.arange(count) == column % count).reshape(jnp.shape(x))

    fn = lambda t: f(moved(t))
    for _ in range(order):
        fn = jax.jacfwd(fn)
    return fn(jnp.zeros(()))
