"""A probe for the convexity on which the gap rests. It can find a violation, not prove that none exists."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core.arrays import epsilon, first_bad_row
from .rowloss import RowLoss, nudge
from .survey import Survey

_DISTANCES = 1.0471 * 2.0 ** np.arange(-40, 40, 0.5)
_FAULTS = (
    "loss is not convex: its slope falls near {place}.",
    "loss is not convex, or hides its slope from autodiff: its value jumps near {place}.",
    "loss returned nan or inf just below {place}, between finite values.",
)


def probe_centres(loss: RowLoss) -> list[np.ndarray]:
    """Where losses tend to have their features: at 0, and at the first few fields of y."""
    columns = [np.asarray(leaf).reshape(len(leaf), -1) for leaf in jax.tree.leaves(loss.y)]
    fields = [column for table in columns for column in table.T[:4]][:4]
    return [np.zeros(len(loss.share), loss.share.dtype), *(f.astype(loss.share.dtype) for f in fields)]


def require_convex(loss: RowLoss, survey: Survey, centre: np.ndarray | Array) -> None:
    """Walk each row's loss from far below `centre` to far above it, and raise at a violation."""
    fault, where = jax.device_get(_probe(loss, survey, centre))
    if (row := first_bad_row(fault > 0)) is not None:
        raise ValueError(
            _FAULTS[fault[row] - 1].format(place=loss.describe(row, where[row]))
            + " fit certifies losses that are convex in f; use a convex one, such as Huber in place of a "
            "bounded loss or Hinge in place of the 0-1 loss, and do not clip or round inside it."
        )


def require_defined(loss: RowLoss, undefined: Array, f: np.ndarray) -> None:
    """Raise if a NaN has acted on the fit as if it were a constraint."""
    if (row := first_bad_row(np.asarray(undefined))) is not None:
        raise ValueError(
            f"loss or its slope becomes nan just beyond {loss.describe(row, f[row])}, and the fit needs to go "
            "there. Use a form that cannot overflow, such as jnp.logaddexp(0, t) for log(1 + exp(t)); "
            "if you mean a constraint, return jnp.inf outside it."
        )


class _Walk(NamedTuple):
    f: Array  # The last point with a finite value and slope; NaN before the first.
    value: Array
    slope: Array
    top_slope: Array
    top_secant: Array
    left_domain: Array
    fault: Array
    where: Array


@jax.jit
def _probe(loss: RowLoss, survey: Survey, centre: Array) -> tuple[Array, Array]:
    eps, zero = epsilon(centre), jnp.zeros_like(centre)
    at_zero = loss(zero).value
    typical = survey.span * survey.slope

    def walk(last: _Walk, offset: Array) -> tuple[_Walk, None]:
        f = centre + (offset + 4 * jnp.sign(offset) * nudge(centre))
        value, slope, _ = loss(f)
        step, rise = f - last.f, value - last.value
        valid = jnp.isfinite(value) & jnp.isfinite(slope) & ~(step <= 0)
        steep = jnp.maximum(jnp.abs(slope), jnp.abs(last.slope))
        sizes = jnp.abs(value) + jnp.abs(last.value) + jnp.abs(at_zero) + typical
        rounding = 16 * eps * (sizes + (steep + survey.slope) * (jnp.abs(f) + jnp.abs(last.f)))

        # Far out, formulas lose either their values or their slopes to rounding, so both must testify.
        bends = slope < last.top_slope - 64 * eps * (jnp.abs(last.top_slope) + survey.slope)
        bends &= rise + rounding < last.top_secant * step
        # Between two points, a convex function rises at a rate between its two slopes.
        mismatch = jnp.maximum(last.slope * step - rise, rise - slope * step)
        jumps = mismatch > 0.1 * (jnp.abs(rise) + steep * step) + rounding + 1e-3 * jnp.abs(at_zero) * (
            steep > 0
        )
        jumps &= jnp.minimum(value, last.value) <= at_zero
        fault = jnp.where(
            valid, jnp.where(last.left_domain, 3, jnp.where(bends, 1, jnp.where(jumps, 2, 0))), 0
        )

        keep = lambda new, old: jnp.where(valid, new, old)
        return _Walk(
            keep(f, last.f),
            keep(value, last.value),
            keep(slope, last.slope),
            keep(jnp.fmax(slope, last.top_slope), last.top_slope),
            keep(jnp.fmax((rise - rounding) / step, last.top_secant), last.top_secant),
            last.left_domain | (~jnp.isfinite(value) & ~jnp.isnan(last.f)),
            jnp.where(last.fault > 0, last.fault, fault.astype(jnp.int32)),
            jnp.where(last.fault > 0, last.where, f),
        ), None

    nan = zero + jnp.nan
    first = _Walk(nan, nan, nan, nan, nan, zero > 0, zero.astype(jnp.int32), zero)
    last, _ = jax.lax.scan(walk, first, np.concatenate([-_DISTANCES[::-1], _DISTANCES]).astype(centre.dtype))
    return last.fault, last.where
