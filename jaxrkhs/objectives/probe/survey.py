"""What a solver must know of a loss before it starts: its floor, its scales, and whether it has corners."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from ...core import Scalar, Tensor, fetch, namespace, surely, to_device
from ..pieces import Pieces, Separable, Smooth
from ..prox import Cut, Line, farthest
from ..search import line_search
from ..term import ScalarTerm, Sides, sides
from .convexity import centres
from .copies import merged


class Survey(NamedTuple):
    """With several outputs, `constant`, `distance` and `slope` have an entry for each."""

    constant: Array  # The best constant prediction if there is an intercept, and otherwise 0.
    start: Array  # The mean loss of that constant.
    floor: Array  # The mean of inf ℓ_i, which may be −∞.
    distance: Array  # How far predictions typically have to move.
    slope: Array  # A typical |ℓ_i′|.
    sharp: Array  # Whether the slope turns within a small fraction of that distance.
    trivial: Array  # Whether the constant minimises every row's loss, up to its own rounding.
    quadratic: Array  # Whether each row had the same curvature wherever it was probed.
    # The pieces of a loss that is put together from its terms, whose scales then differ from row to row.
    assembled: tuple[Any, ...] = ()

    @property
    def pieces(self) -> Pieces:
        """One for each term."""
        plain = Smooth if self.constant.ndim else Separable
        return self.assembled or (plain(self.distance, self.slope, self.sharp),)

    @property
    def curvature(self) -> Array:
        """A typical ℓ_i″, or what stands for it if the loss has kinks."""
        return self.slope / self.distance

    @property
    def energy(self) -> Array:
        """About what a fit can gain. Outliers do not inflate it, if the loss is sharp."""
        return (self.distance * self.slope).reshape(*self.floor.shape, -1).sum(-1)


@np.errstate(invalid="ignore", over="ignore")
def survey(loss: ScalarTerm, intercept: bool, kinked: bool = False) -> Survey:
    """Measure a convex loss by asking where its slope takes a few chosen values."""
    loss = merged(loss) or loss
    xp, dtype = namespace(loss), loss.share.dtype
    share, eps, far = xp.asarray(loss.share, float), float(np.finfo(dtype).eps), 1e-6 * farthest(loss.share)
    either = lambda value, otherwise: xp.where(value != 0, value, otherwise)

    def mean(values: Tensor, rows: Scalar = True) -> Any:
        weights = share * rows
        return xp.sum(weights * xp.where(weights > 0, values, 0)) / either(xp.sum(weights), 1)

    def slopes(f: Scalar) -> Any:
        _, below, above, *_ = _sides(loss, f)
        return xp.where(xp.isfinite(below), xp.where(xp.isfinite(above), below / 2 + above / 2, below), above)

    def measure_distance(f: Scalar, slope: Scalar) -> tuple[Any, Any]:
        """The mean distance to half the slope; and the same with outliers trimmed."""
        each = xp.abs(_solve(loss, f, slope / 2, typical)[1].point - f)
        rows = (slope != 0) & (each < far) & (share > 0)
        # The best constant often lies at a kink, which it can miss by several roundings.
        moving = rows & (each > 64 * eps * xp.abs(f))
        median = xp.sort(xp.where(moving, each, np.inf))[xp.sum(moving) // 2]
        return mean(each, rows), mean(xp.minimum(each, 20 * median), rows)

    constant, slope = xp.zeros((), dtype), slopes(0)
    typical = mean(xp.abs(slope))
    distance, trimmed = measure_distance(constant, slope)
    if intercept:
        # A prox this stiff is the loss itself, except that it stays finite and has no jumps in slope.
        reach = either(trimmed, either(distance, 1))
        trial = _solve(loss, 0, 0, typical, xp.minimum(typical / reach / eps, far), reach)[0]
        gain = mean(_sides(loss, 0).value.astype(float) - _sides(loss, trial).value)
        good = (typical > 0) & (gain >= 0) & xp.isfinite(there := slopes(trial)).all()
        constant, slope = xp.where(good, trial, constant), xp.where(good, there, slope)
        typical = either(mean(xp.abs(slope)), typical)
        found, trimmed = measure_distance(constant, slope)
        distance = either(found, distance)

    at = _sides(loss, constant)
    cuts = [_solve(loss, constant, slope * fraction, typical)[1] for fraction in (0, 0.4, 0.9, -0.6, 3)]
    lowest = cuts[0]
    # A loss that is still falling far out has no floor.
    nearer = _sides(loss, lowest.point * 1e-3).value
    falling = nearer - lowest.value > 1e-3 * xp.abs(at.value - nearer)
    unbounded = xp.any((xp.abs(lowest.point) > far) & falling) | ~xp.isfinite(lowest.value).all()
    minima = xp.fmin(lowest.value - xp.abs(lowest.tangent) * lowest.width, at.value)
    floor = xp.where(unbounded, -np.inf, mean(minima))

    least = 4 * eps * xp.abs(constant)
    distance, typical = either(xp.maximum(distance, least), 1), either(typical, 1)
    steep = 30 * xp.maximum(typical, xp.abs(slope)) / distance
    sharp = kinked | xp.any(xp.stack([(cut.curvature > steep) & _is_real(cut, far) for cut in cuts]))
    # Such a loss does not follow outliers, so they should not set its scale.
    distance = xp.where(sharp, either(xp.maximum(trimmed, least), distance), distance)
    trivial = xp.all((xp.abs(lowest.point - constant) <= 2 * lowest.width) | (share == 0))
    # Minima that are a few floats apart still differ, if the values can tell.
    above = (at.value - lowest.value > 8 * eps * xp.abs(at.value)) & (share > 0)
    highest = xp.max(xp.where(share > 0, lowest.point, -np.inf))
    trivial &= xp.all((lowest.point == highest) | (share == 0)) | ~xp.any(above)
    if intercept and surely(trivial) and (fields := centres(loss)[1:]):
        # The search ends a few floats from a y that is constant.
        exact = _sides(loss, own := fields[0][np.argmax(share)])
        constant, at = (own, exact) if mean(exact.value) < mean(at.value) else (constant, at)
    numbers = map(to_device, (constant, mean(at.value), floor, distance, typical))
    alike = xp.stack([xp.abs(cut.curvature - lowest.curvature) <= 1e-3 * lowest.curvature for cut in cuts])
    flags = (to_device(flag, bool) for flag in (sharp, trivial, ~sharp & xp.all(alike)))
    return Survey._make([*numbers, *flags, ()])


def lowest_points(loss: ScalarTerm) -> Any:
    """Where each row's loss is least, if it is convex and that point is within reach; otherwise about 0."""
    cut = _solve(loss, 0, 0, 1)[1]
    return namespace(loss).where((cut.value <= _sides(loss, 0).value) & (abs(cut.point) < 1e12), cut.point, 0)


def _column(loss: ScalarTerm, value: Scalar) -> Any:
    xp = namespace(loss)
    return xp.broadcast_to(xp.asarray(value, loss.share.dtype), loss.share.shape)


def _sides(loss: ScalarTerm, f: Scalar) -> Sides:
    return fetch(sides(loss, _column(loss, f), _column(loss, 0)))[1]


def _solve(
    loss: ScalarTerm, f: Scalar, slope: Scalar, scale: Scalar, rho: Scalar = 0, reach: Scalar = 0
) -> tuple[Any, Cut]:
    """The prox from f. With a `reach`, f is first shifted until the slopes sum to zero."""
    number, column = partial(namespace(loss).asarray, dtype=loss.share.dtype), partial(_column, loss)
    line = Line(column(reach > 0), *map(number, (0, 0, 0, 0, -np.inf, np.inf, reach)))
    return fetch(line_search(loss, column(f), column(slope), column(rho), number(scale), line))[1]


def _is_real(cut: Cut, far: float) -> Any:
    """Rows whose point is a feature of the loss, not the end of the search or an overflow."""
    return (abs(cut.point) < far) & ~cut.undefined & (abs(cut.value) < far)
