"""The user's problem, once its arguments have been checked."""

import dataclasses
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import Numbers, safe_sqrt
from ..core.padding import idle_rows, take
from ..objectives.penalties import Penalty, Ridge
from ..objectives.term import DataTerm, mean_loss
from ..operators.design import Design
from ..operators.features import in_features
from ..operators.observed.design import ObservedDesign
from .basis import Basis, Frame


class Problem(NamedTuple):
    """For each of the penalties Q: minimise Σ share_i ℓ_i(f(x_i) + (Bβ)_i) + Q(‖f‖)."""

    design: Design
    loss: DataTerm
    basis: Basis
    penalties: tuple[Penalty, ...] = ()
    frame: Frame | None = None  # Unless β is the intercept alone.

    @property
    def intercept(self) -> bool:
        """Whether B's first column is all ones."""
        return self.frame.level if self.frame else bool(self.basis.intercept)

    @property
    def penalty(self) -> Penalty:
        (only,) = self.penalties
        return only

    def objective(self, alpha: Array, intercept: Numbers) -> Array:
        Q, Ka = self.penalty, self.design.evaluate(alpha)
        norm2, b = jnp.sum(alpha * Ka), jnp.asarray(intercept, Ka.dtype)
        # Ridge needs no root, which would lose its second derivative at α = 0.
        cost = Q.lam * norm2 if isinstance(Q, Ridge) else Q(safe_sqrt(norm2))
        return mean_loss(self.loss, Ka + jnp.broadcast_to(b, Ka.shape)) + cost

    def variables(self, Q: Penalty) -> "Problem":
        """The problem for one penalty, with only the parts that a fit can be differentiated in."""
        return Problem(self.design, self.loss, self.basis, (Q,))

    def on(self, design: Design) -> "Problem":
        """The same problem on a design with more rows, be they padding or centres. They get no loss."""
        if isinstance(design, ObservedDesign) and design.size != self.design.size:
            return self._by_blocks(design)
        n = self.loss.shape[0]
        if not (count := design.rows - n):
            return self._replace(design=design)
        basis = self.basis.take(idle_rows(n, count, self.design.size))
        loss = self.loss.with_idle_rows(count, self.design.size)
        return self._replace(design=design, loss=loss, basis=basis)

    def _by_blocks(self, design: ObservedDesign) -> "Problem":
        """Each term has its own padding."""
        own, index = self.design.size, design.originals[0]
        # One term that stands alone also has the centres' rows.
        shapes = zip(design.weights.shapes, cast(ObservedDesign, self.design).weights.shapes, strict=True)
        pairs = zip(self.loss.terms, shapes, strict=True)
        terms = [term.with_idle_rows(size - n, n) for term, ((size, _), (n, _)) in pairs]
        basis = self.basis.take(np.append(index, np.arange(own, self.design.rows)))
        frame = self.frame and dataclasses.replace(self.frame, sizes=take(self.frame.sizes, index))
        return Problem(design, self.loss.with_terms(terms), basis, self.penalties, frame)

    def padded(self, memory: float | None, features: bool = True) -> "Problem":
        """The solver's form: on a number of rows that others share, and in any explicit features."""
        design = self.design.padded(memory)
        return self.on(in_features(design) if features else design)
