"""Columns of levels, such as shops or patients. Like a token of a `Bag`, a level is known by its digest."""

import functools
import numbers
from decimal import Decimal
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...core import Batch, PyTree, is_traced, namespace
from ...core.batches import batch_length, has_fields, named_fields
from ...core.checks import first_bad_row, is_missing
from ...core.memory import densified
from ...core.times import in_days, kind_of
from ..base import Kernel, flatten
from .bags import WORDS, as_words, digest


class Categorical(Kernel):
    """k(x, z) = 1 if the levels x and z are equal, and 0 otherwise. Of several columns, all must be equal.

    Levels are numbers or text, and new ones may appear at any time. c * Categorical() is a random effect.
    """

    def encode(self, X: Batch) -> Any:
        return _encoded(X, "X")

    def _encode(self, X: Batch, name: str) -> Any:
        return _encoded(X, name) if self._built_in() else self.encode(X)

    def evaluate(self, x: PyTree, z: PyTree) -> Array:
        return self._matrix(flatten(x)[None], flatten(z)[None], True)[0, 0]

    def _matrix(self, A: Array, B: Array, careful: bool) -> Array:
        same = (A[:, None, j] == B[None, :, j] for j in range(A.shape[1]))
        return functools.reduce(jnp.logical_and, same).astype(A.dtype)

    def _stationary(self) -> bool:
        return True

    def _width(self, features: PyTree) -> int:
        return 1


def _encoded(X: Batch, name: str) -> Any:
    """The words of all the columns, side by side."""
    if has_fields(X) or hasattr(X, "columns"):
        batch_length(X, name)
        fields = named_fields(X, name)
        labels = sorted(fields) if isinstance(X, dict) else fields
        words = [_encoded(fields[label], label) for label in labels]
        return namespace(words).concatenate(words, 1)
    if is_traced(X):
        X = jax.lax.stop_gradient(jnp.asarray(X))
        like = jax.ShapeDtypeStruct((*X.shape, WORDS), np.float32)
        return jax.pure_callback(_words, like, X, vmap_method="expand_dims").reshape(len(X), -1)
    levels = np.asanyarray(densified(X, name), None if hasattr(X, "__array__") else object)
    batch_length(levels, name)
    if (row := first_bad_row(is_missing(levels))) is not None:
        raise ValueError(
            f"{name} has a missing value in row {row}, and Categorical cannot tell which rows share its "
            'level. Drop that row, or fill in a level of its own, such as "unknown".'
        )
    return _words(levels, name).reshape(len(levels), -1)


def _words(levels: np.ndarray, name: str = "X") -> np.ndarray:
    """The digest of each entry, along a new last axis."""
    flat = np.asarray(levels).ravel()
    if flat.dtype == object:
        places: dict[Any, int] = {}
        try:
            index = np.array([places.setdefault(level, len(places)) for level in flat])
        except TypeError as error:
            raise TypeError(f"{name} is not a column of levels ({error}). Pass numbers or text.") from None
        distinct: Any = list(places)
    else:
        distinct, index = np.unique(flat, return_inverse=True)
    words = as_words([digest(_spelling(level, name).encode("utf-8", "surrogatepass")) for level in distinct])
    return words.astype(np.float32)[index].reshape(*levels.shape, WORDS)


def _spelling(level: Any, name: str) -> str:
    """The same for equal levels, whatever their types. Stored models depend on it."""
    if kind_of(level):
        return f"milliseconds {round(864e5 * float(in_days(np.array([level]))[0]))}"
    if issubclass(type(level), numbers.Real | Decimal | np.bool_):
        if abs(level) < np.inf and level == int(level):
            return f"number {int(level)}"
        # 0.1 is the same level after a cast to float32.
        value = float(level)
        return f"number {float(str(np.float32(value))) if float(np.float32(value)) == value else value!r}"
    if type(level).__repr__ is object.__repr__:
        raise TypeError(f"{name} has a {type(level).__name__}, which is no level. Pass numbers or text.")
    return f"text {level.decode('utf-8', 'surrogateescape') if isinstance(level, bytes) else level}"
