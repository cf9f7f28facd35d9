"""The part of a model that is not penalised."""

from typing import Any

from jax import Array

from ..core import Batch, Module, count_rows, is_traced
from ..core.padding import crop, repeat_rows, size_for
from ..kernels import Kernel, Points, prepare_like
from ..kernels.inputs.prepare import as_batch
from .explicit import combine


class Trend(Module):
    """β·φ(x), where the basis φ is the features of a kernel."""

    kernel: Kernel
    like: Points  # One point, whose form the others must have.
    beta: Any

    def __call__(self, X: Batch) -> Array:
        return self.on(prepare_like(self.kernel, X, self.like, "X", "the training X"))

    def on(self, X: Points) -> Array:
        padded = X if is_traced(self, X) else repeat_rows(X, size_for(X))
        return crop(combine(self.kernel, padded, self.beta), count_rows(X))

    def at(self, x: Batch) -> Array:
        return self(as_batch(self.kernel, x))[0]
