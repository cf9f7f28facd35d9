"""The part of a model that is not penalised."""

from collections.abc import Callable
from typing import Any

from jax import Array

from ..core import Batch, Module, PyTree, count_rows, is_traced
from ..core.padding import crop, repeat_rows, size_for
from ..core.userfunction import UserFunction
from ..kernels import After, Kernel, Linear, Points, prepare_like
from ..kernels.inputs.prepare import as_batch
from ..kernels.inputs.tables import column_names
from .explicit import combine
from .wide import at_any_points


def basis_kernel(basis: Callable[[PyTree], Array]) -> Kernel:
    """The kernel whose features are the basis. It reads points and freezes code as any kernel does."""
    return After(Linear(), UserFunction.wrap(basis, "basis"))


class Trend(Module):
    """β·φ(x), for the basis φ."""

    kernel: Any  # Its `basis_kernel`.
    like: Points  # One point, whose form the others must have.
    beta: Any

    def __call__(self, X: Batch) -> Array:
        keys = list(
            self.like.values if isinstance(self.like.values, dict) else self.like.source.columns or ()
        )
        if keys and set(keys) < set(X if isinstance(X, dict) else column_names(X) or ()):
            X = {key: X[key] for key in keys} if isinstance(X, dict) else X[keys]
        return self._values(prepare_like(self.kernel, X, self.like, "X", "the training X"))

    @property
    def _is_wide(self) -> bool:
        return self.like.is_wide

    @at_any_points
    def _values(self, X: Points) -> Array:
        padded = X if is_traced(self, X) else repeat_rows(X, size_for(X))
        return crop(combine(self.kernel, padded, self.beta), count_rows(X))

    def basis(self, x: PyTree) -> Array:
        return self.kernel.fn(x)

    def at(self, x: Batch) -> Array:
        return self(as_batch(self.kernel, x))[0]
