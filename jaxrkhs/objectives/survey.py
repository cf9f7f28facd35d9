"""What a solver must know of a loss before it starts: its floor, its scales, and whether it has corners."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from ..core.arrays import to_device
from .prox import Cut, Line, farthest, search
from .rowloss import RowLoss, Sides, evaluate


class Survey(NamedTuple):
    """With several outputs, `constant`, `span` and `slope` have an entry for each."""

    constant: Array  # The best constant prediction if there is an intercept, and otherwise 0.
    start: Array  # The mean loss of that constant.
    floor: Array  # The mean of inf ℓ_i, which may be −∞.
    span: Array  # How far predictions typically have to move.
    slope: Array  # A typical |ℓ_i′|.
    sharp: Array  # Whether the slope turns within a small fraction of the span.
    trivial: Array  # Whether the constant minimises every row's loss, up to its own rounding.


def survey(loss: RowLoss, intercept: bool) -> Survey:
    """Measure a convex loss by asking where its slope takes a few chosen values."""
    share = np.asarray(loss.share)
    dtype, eps = share.dtype, float(np.finfo(share.dtype).eps)
    zero, one, inf = (dtype.type(value) for value in (0, 1, np.inf))
    zeros, far = np.zeros_like(share), 1e-6 * farthest(loss.share)

    def mean(values: Any, rows: Any = True) -> float:
        weights = share.astype(float) * rows
        return float(weights @ np.where(weights > 0, values, 0) / weights.sum()) if weights.any() else 0.0

    def slopes(f: float) -> np.ndarray:
        _, below, above = _sides(loss, zeros + one * f)
        return np.where(np.isfinite(below), np.where(np.isfinite(above), below / 2 + above / 2, below), above)

    def solve(f: float, slope: np.ndarray, rho: float = 0.0, reach: float = 0.0) -> tuple[float, Cut]:
        line = Line(zeros + (reach > 0), zero, zero, zero, zero, -inf, inf, one * reach)  # type: ignore[arg-type]
        shift, cut = search(loss, zeros + one * f, slope, zeros + one * rho, one * typical, line)
        return f + float(shift), jax.device_get(cut)

    def measure_span(f: float, slope: np.ndarray, trim: bool = False) -> float:
        distance = np.abs(solve(f, slope / 2)[1].point - f)
        rows = (slope != 0) & (distance < far) & (share > 0)
        moving = distance[rows & (distance > 8 * eps * abs(f))]
        return mean(np.minimum(distance, 20 * np.median(moving)) if trim and moving.size else distance, rows)

    constant, slope = 0.0, slopes(0)
    typical = mean(np.abs(slope))
    span = measure_span(0, slope)
    if intercept and typical:
        # A prox this stiff is the loss itself, except that it stays finite and has no jumps in slope.
        reach = span or 1.0
        trial = solve(0, zeros, min(typical / reach / eps, far), reach)[0]
        values = [_sides(loss, zeros + one * f).value for f in (0, trial)]
        if mean(values[1] - values[0].astype(float)) <= 0 and np.isfinite(slopes(trial)).all():
            constant, slope = float(one * trial), slopes(trial)
            typical, span = mean(np.abs(slope)) or typical, measure_span(constant, slope) or span

    at = _sides(loss, zeros + one * constant)
    cuts = [solve(constant, slope * dtype.type(fraction))[1] for fraction in (0, 0.4, 0.9, -0.6, 3)]
    lowest = cuts[0]
    # A loss that is still falling far out has no floor.
    nearer = _sides(loss, lowest.point * dtype.type(1e-3)).value
    falling = nearer - lowest.value > 1e-3 * np.abs(at.value - nearer)
    unbounded = np.any((np.abs(lowest.point) > far) & falling) or not np.isfinite(lowest.value).all()
    floor = (
        -np.inf
        if unbounded
        else mean(np.fmin(lowest.value - np.abs(lowest.tangent) * lowest.width, at.value))
    )

    span, typical = max(span, 4 * eps * abs(constant)) or 1.0, typical or 1.0
    sharp = any(
        np.any((cut.curvature > 30 * np.maximum(typical, np.abs(slope)) / span) & _is_real(cut, far))
        for cut in cuts
    )
    if sharp:  # Such a loss does not follow outliers, so they should not set its scale.
        span = max(measure_span(constant, slope, trim=True), 4 * eps * abs(constant)) or span
    trivial = np.all((np.abs(lowest.point - constant) <= 2 * lowest.width) | (share == 0))
    numbers = map(to_device, (constant, mean(at.value), floor, span, typical))
    return Survey(*numbers, sharp=to_device(sharp, bool), trivial=to_device(trivial, bool))  # type: ignore[misc]


def lowest_points(loss: RowLoss) -> np.ndarray:
    """Where each row's loss is least, if it is convex and that point is within reach; otherwise about 0."""
    zeros = np.zeros_like(loss.share)
    zero, one, inf = (zeros.dtype.type(value) for value in (0, 1, np.inf))
    line = Line(zeros, zero, zero, zero, zero, -inf, inf, zero)  # type: ignore[arg-type]
    cut = jax.device_get(search(loss, zeros, zeros, zeros, one, line)[1])
    lower = (cut.value <= _sides(loss, zeros).value) & (np.abs(cut.point) < 1e12)
    return np.where(lower, cut.point, 0)


def _sides(loss: RowLoss, f: Array | np.ndarray) -> Sides:
    return jax.device_get(evaluate(loss, f, np.zeros_like(f)))


def _is_real(cut: Cut, far: float) -> np.ndarray:
    """Rows whose point is a feature of the loss, not the end of the search or an overflow."""
    return (np.abs(cut.point) < far) & ~cut.undefined & (np.abs(cut.value) < far)
