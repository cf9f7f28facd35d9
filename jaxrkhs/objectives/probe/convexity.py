"""A probe for the convexity on which the gap rests. It can find a violation, not prove that none exists."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...core import Tensor, dot, eagerly, epsilon, fetch, jit_briefly, select
from ...core.checks import first_bad_row
from ...core.devices import default_device
from ...core.padding import take
from ..term import RowTerm, ScalarTerm, Section, nudge, row_values, sides
from .copies import LONG, distinct, merged
from .places import row_places

_DISTANCES = 1.0471 * 2.0 ** np.arange(-40, 40, 0.5)
_DENT, _HOLE = 1, 2
_COLUMNS = 4  # Of each field, round which to probe.
_FEW, _BLOCK = 64, 8192  # Rows that walk together.


class NotFiniteAtZero(ValueError):
    """It reaches the user only if no other point will do."""


def require_usable(loss: ScalarTerm) -> None:
    zeros = np.zeros(len(loss.share), loss.share.dtype)
    value, below, above, *_ = jax.device_get(sides(loss, zeros, zeros))
    if (row := first_bad_row(~np.isfinite(value))) is not None:
        raise NotFiniteAtZero(f"loss returned {value[row]} for {loss.describe(row, 0)}.")
    if (row := first_bad_row(~np.isfinite(below) & ~np.isfinite(above))) is not None:
        raise ValueError(
            f"loss has slope {above[row]} on both sides of {loss.describe(row, 0)}. Autodiff fails on a root "
            "or a logarithm of 0, even in a term that vanishes; guard that term with jnp.where."
        )


def centres(loss: ScalarTerm) -> list[np.ndarray]:
    """Where losses tend to have their features: at 0, and at the first few fields of the rows' data."""
    context, direction = (
        (loss.context[0], loss.parameters[1]) if isinstance(loss, Section) else (loss.context, ())
    )
    _, (data, direction) = fetch((jax.tree.leaves((loss.y, context)), direction))
    # Of a target for each of many outputs, only this output's counts.
    tables = [leaf.reshape(len(leaf), -1) for leaf in data]
    each = (
        own.T[:_COLUMNS] if not _COLUMNS < own.shape[1] == len(direction) else [own @ direction]
        for own in tables
    )
    fields = [column for columns in each for column in columns]
    return [field.astype(loss.share.dtype) for field in [np.zeros(len(loss.share)), *fields[:8]]]


def is_convex(loss: ScalarTerm, centre: np.ndarray | Array) -> bool:
    """Walk each row's loss from far below `centre` to far above it, to find a falling slope or a jump."""
    fault, where = _all_faults(loss, centre)
    if (row := first_bad_row(fault == _HOLE)) is not None:
        raise ValueError(
            f"loss returned nan or inf just below {loss.describe(row, where[row])}, between finite values. "
            "It may be infinite only outside one interval; guard the formula there with jnp.where."
        )
    return not fault.any()


def is_convex_at_its_places(loss: ScalarTerm) -> bool:
    batches = zip(*row_places(loss), strict=True)
    return not any(_all_faults(loss.on_rows(rows), centre)[0].any() for rows, centre in batches)


def _all_faults(loss: ScalarTerm, centre: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """`faults`, in blocks that stay in a CPU's cache. Of equal rows, as labels give, only the first walks."""
    if len(centre) <= _BLOCK or default_device().platform != "cpu":
        return jax.device_get(faults(loss, centre))
    (*data, centre), live = fetch((loss.y, loss.context, centre))[1], np.flatnonzero(loss.share)
    repeats = len(distinct(live[:_BLOCK], (data, centre))[0]) < _BLOCK / 2
    rows = np.sort(distinct(live, (data, centre))[0]) if repeats else live
    if len(rows) > LONG and merged(loss):  # These are walks along a few functions, which a sample will cover.
        rows = np.sort(rows[np.argsort(centre[rows])[np.linspace(0, len(rows) - 1, LONG).astype(int)]])
    scales, fault, where = _scales(loss), np.zeros(len(centre), np.int32), np.zeros_like(centre)
    for part in np.array_split(rows, -(-len(rows) // _BLOCK)):
        index = np.resize(part, min(size for size in (_FEW, LONG, _BLOCK) if size >= len(part)))
        own = loss.replace_rows(take(loss.share, index), partial(take, index=index))
        fault[index], where[index] = faults(own, centre[index], scales)
    return fault, where


@eagerly
def require_dependence(loss: RowTerm) -> None:
    """Raise if the loss is the same at 0 and far out on both sides, which makes f = 0 look optimal."""
    at = lambda f: np.asarray(row_values(loss, np.full(loss.shape, f, loss.share.dtype)))
    first, *others = map(at, (0, -1e12, 1e12))
    if all(np.array_equal(first, other) for other in others):
        raise ValueError(
            "loss does not depend on f at any point that was tried. Check that it reads f; if it is flat "
            "outside a narrow range, pass that range's centre as y."
        )


def require_defined(loss: RowTerm, undefined: Array, f: np.ndarray) -> None:
    """Raise if a NaN has acted on the fit as if it were a constraint."""
    if (row := first_bad_row(np.asarray(undefined))) is not None:
        place = loss.describe(row, f[row].tolist())
        raise ValueError(
            f"loss or its slope becomes nan just beyond {place}, and the fit needs to "
            "go there. Use a form that cannot overflow, such as jnp.logaddexp(0, t) for log(1 + exp(t)); "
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


@jit_briefly
def _scales(loss: ScalarTerm) -> Array:
    """A typical value and slope near 0. Terms that cancel inside the loss leave rounding on that scale."""
    near = jax.vmap(loss)(
        jnp.zeros_like(loss.share)[None] + np.array([[0], [-1.047], [1.047]], loss.share.dtype)
    )
    means = dot(jnp.nan_to_num(jnp.abs(jnp.stack(near[:2])), posinf=0), loss.share)
    return means[:, 0] + jnp.minimum(jnp.maximum(means[:, 1], means[:, 2]), 1)


@jit_briefly
def faults(loss: ScalarTerm, centre: Array, scales: Array | None = None) -> tuple[Array, Array]:
    """The first fault on each row's walk, or 0; and its place."""
    eps, zero = epsilon(centre), jnp.zeros_like(centre)
    at_zero, (typical, typical_slope) = loss(zero).value, _scales(loss) if scales is None else scales

    def walk(last: _Walk, offset: Tensor) -> tuple[_Walk, None]:
        f = centre + (offset + 4 * jnp.sign(offset) * nudge(centre))
        value, slope, _ = loss(f)
        step, rise = f - last.f, value - last.value
        valid = jnp.isfinite(value) & jnp.isfinite(slope) & ~(step <= 0)
        steep = jnp.maximum(jnp.abs(slope), jnp.abs(last.slope))
        sizes = jnp.abs(value) + jnp.abs(last.value) + jnp.abs(at_zero) + typical
        rounding = 16 * eps * (sizes + (steep + typical_slope) * (jnp.abs(f) + jnp.abs(last.f)))

        # Far out, formulas lose either their values or their slopes to rounding, so both must testify.
        bends = slope < last.top_slope - 64 * eps * (jnp.abs(last.top_slope) + typical_slope)
        bends &= rise + rounding < last.top_secant * step
        # Between two points, a convex function rises at a rate between its two slopes.
        mismatch = jnp.maximum(last.slope * step - rise, rise - slope * step)
        allowed = 0.1 * (jnp.abs(rise) + steep * step) + rounding + 1e-3 * jnp.abs(at_zero) * (steep > 0)
        jumps = mismatch > allowed
        # High up, a jump is more likely rounding, unless it is at the centre itself.
        central = jnp.abs(offset) <= 64 * eps * (1 + jnp.abs(centre)) + _DISTANCES[0]
        jumps &= (jnp.minimum(value, last.value) <= at_zero) | central
        fault = jnp.where(valid, jnp.where(last.left_domain, _HOLE, _DENT * (bends | jumps)), 0)

        tops = jnp.fmax(slope, last.top_slope), jnp.fmax((rise - rounding) / step, last.top_secant)
        left_domain = last.left_domain | (~jnp.isfinite(value) & ~jnp.isnan(last.f))
        found = select(last.fault > 0, (last.fault, last.where), (fault.astype(jnp.int32), f))
        return _Walk(*select(valid, (f, value, slope, *tops), last[:5]), left_domain, *found), None

    nan = zero + jnp.nan
    first = _Walk(nan, nan, nan, nan, nan, zero > 0, zero.astype(jnp.int32), zero)
    last, _ = jax.lax.scan(walk, first, np.concatenate([-_DISTANCES[::-1], _DISTANCES]).astype(centre.dtype))
    return last.fault, last.where
