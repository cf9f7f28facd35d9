"""The losses to first order round a fit: which rows sit at a kink, and how their data move them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..core import PyTree, by_row, safe_divide, take_rows
from ..objectives.probe.survey import Survey
from ..objectives.prox import prox
from ..objectives.term import DataTerm, ScalarTerm, VectorTerm, nudge

_RHO = 30  # In the survey's curvature. A row counts as at a kink if the prox with this rho puts it there.


class Linearised(NamedTuple):
    """Except for `rows` and a coupled loss's `curvature`, each array has the shape of the predictions."""

    rows: Array  # Each row's own number; or, if it has no share and its loss is undefined, another's.
    point: Array  # The prediction; at a kink, just below it.
    beyond: Array  # Just above a kink.
    slope: Array
    curvature: Array
    jump: Array  # In the slope. It is 0 away from kinks, and infinite at the end of the loss's domain.

    def terms(self, loss: DataTerm) -> tuple[Array, Array, Array]:
        """The mean loss, each row's weighted slope, and minus its kink's position, all up to constants.

        Their derivatives in the loss's data are the true ones. A kink lies where the two pieces of the loss
        cross, so it moves by minus the change in their difference over the jump in slope.
        """
        every = _every_row(loss, self.rows)
        value, slope, _ = every(self.point)
        if isinstance(every, VectorTerm):
            moved = lambda e: every(jnp.where(e[None], self.beyond, self.point)).value
            across = jax.vmap(moved, 0, 1)(jnp.eye(every.outputs, dtype=bool)) - value[:, None]
        else:
            across = every(self.beyond).value - value
        share = by_row(loss.share, slope)
        return jnp.sum(loss.share * value), share * slope, safe_divide(across, self.jump)


def _every_row(loss: DataTerm, rows: Array) -> DataTerm:
    """The loss with no row masked, since a weight of 0 has a derivative too."""
    return loss.replace_rows(jnp.ones_like(loss.share), lambda tree: take_rows(tree, rows))


def linearise(loss: DataTerm, survey: Survey, z: Array, multiplier: Array, separable: bool) -> Linearised:
    """`multiplier` holds the slopes that the fit asks of the losses."""
    own, beside = jnp.arange(len(z)), z + nudge(z)
    rows = jnp.where(jnp.isfinite(_every_row(loss, own)(z).value), own, jnp.argmax(loss.share))
    every, beside = _every_row(loss, rows), beside[rows]

    def kinks(loss: DataTerm, z: Array, multiplier: Array, slope: Array, distance: Array) -> PyTree:
        cut = prox(loss, z, multiplier, _RHO * slope / distance, slope)
        jump = jnp.where(jnp.isinf(cut.curvature) & (loss.share > 0), cut.high - cut.low, 0)
        return cut.point, cut.point + jnp.where(cut.wall == 0, cut.width, 0), jump

    scales = z, multiplier, survey.slope, survey.distance
    if isinstance(loss, ScalarTerm):
        low, high, jump = kinks(loss, *scales)
    elif separable:
        assert isinstance(loss, VectorTerm)
        section = lambda e, *rest: kinks(loss.section(beside * (1 - e[None]), e), *rest)
        low, high, jump = jax.vmap(section, -1, -1)(jnp.eye(loss.outputs, dtype=z.dtype), *scales)
    else:
        low, high, jump = z, z, jnp.zeros_like(z)
    point = jnp.where(jump > 0, low, beside)
    _, slope, curvature = every(point)
    curvature = jnp.diagonal(curvature, 0, 1, 2) if separable else curvature
    return Linearised(rows, point, jnp.where(jump > 0, high, point), slope, curvature, jump)
