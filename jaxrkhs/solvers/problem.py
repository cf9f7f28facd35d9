"""What a method is asked to solve."""

from typing import Any, NamedTuple

from jax import Array

from ..core.arithmetic import safe_divide
from ..objectives.rowloss import by_row
from ..objectives.survey import Survey


class Data(NamedTuple):
    """The part of a problem that does not involve the loss's code, and so compiles once for all losses."""

    operator: Any  # An `Operator`, or `Operators` for several outputs.
    share: Array
    lam: Array
    intercept: Array
    survey: Survey

    @property
    def C(self) -> Array:
        """At the optimum, α_i = −C_i ℓ_i′(f(x_i))."""
        return self.share / (2 * self.lam)

    def slopes(self, alpha: Array) -> Array:
        """The slopes that would make α optimal."""
        return -safe_divide(alpha, by_row(self.C, alpha))


class Problem(NamedTuple):
    """Minimise Σ share_i ℓ_i((Kα)_i + b) + lam αᵀKα over α, and over b if there is an intercept."""

    loss: Any  # A `RowLoss` or a `VectorLoss`.
    data: Data
