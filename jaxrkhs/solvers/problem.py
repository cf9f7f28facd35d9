"""What a method is asked to solve."""

from typing import NamedTuple

from jax import Array

from ..core.arrays import safe_divide
from ..linalg.operators import Operator
from ..objectives.rowloss import RowLoss
from ..objectives.survey import Survey


class Data(NamedTuple):
    """The part of a problem that does not involve the loss's code, and so compiles once for all losses."""

    operator: Operator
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
        return -safe_divide(alpha, self.C)


class Problem(NamedTuple):
    """Minimise Σ share_i ℓ_i((Kα)_i + b) + lam αᵀKα over α, and over b if there is an intercept."""

    loss: RowLoss
    data: Data
