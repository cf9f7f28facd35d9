"""The user's problem, once its arguments have been checked."""

from typing import NamedTuple

import numpy as np

from ..core import Tensor, fetch
from ..core.padding import idle_rows
from ..objectives.penalties import Penalty
from ..objectives.rounding import Lost
from ..objectives.term import DataTerm
from ..operators.design import Design
from .basis import Basis, Frame


class Problem(NamedTuple):
    """For each of the penalties Q: minimise Σ share_i ℓ_i(f(x_i) + (Bβ)_i) + Q(‖f‖)."""

    design: Design
    loss: DataTerm
    basis: Basis
    penalties: tuple[Penalty, ...] = ()
    origin: np.ndarray | None = None  # An offset that was taken out of y, and belongs to the intercept.
    lost: tuple[Lost, ...] = ()  # What rounding took from each term's y.
    frame: Frame | None = None  # Unless β is the intercept alone.

    @property
    def intercept(self) -> bool:
        """Whether B's first column is all ones."""
        return self.frame.level if self.frame else bool(self.basis.intercept)

    @property
    def penalty(self) -> Penalty:
        (only,) = self.penalties
        return only

    def variables(self, Q: Penalty) -> "Problem":
        """The problem for one penalty, with only the parts that a fit can be differentiated in."""
        return Problem(self.design, self.loss, self.basis, (Q,))

    def on(self, design: Design) -> "Problem":
        """The same problem on a design with more rows, be they padding or centres. They get no loss."""
        n = self.loss.shape[0]
        if not (count := design.rows - n):
            return self._replace(design=design)
        basis = self.basis.take(idle_rows(n, count, self.design.size))
        loss = self.loss.with_idle_rows(count, self.design.size)
        return self._replace(design=design, loss=loss, basis=basis)

    def padded(self, memory: float | None) -> "Problem":
        """The same problem on a number of rows that others share, and so share its compiled code."""
        return self.on(self.design.padded(memory))

    def relative(self, intercept: Tensor) -> Tensor:
        """An intercept as the loss sees it."""
        return intercept if self.origin is None else fetch(intercept)[1] - self.origin
