"""Whether a loss's slope jumps anywhere near some predictions. The loss need not be convex."""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from ...core import Tensor, by_row, jit_pass, to_device
from ..coupled import CoupledTerm
from ..pieces import times
from ..term import DataTerm, mean_loss, row_derivatives

_REACHES = 0.1, 3.0  # In units of the survey's distance.
_HALVINGS = 18
_SLIGHT = 1e-3  # Of the slopes. A jump this small could be their rounding.

_bend = jit_pass(CoupledTerm.bend)
Slopes = Callable[[np.ndarray], np.ndarray]  # From a distance along each line to the slopes and their rates.


def has_kinks(term: DataTerm, z: np.ndarray, distance: Array) -> bool:
    """Each row is searched along a line through z, and the rows of a coupled loss along one line."""
    z = z.astype(float)
    rng, lines = np.random.default_rng(0), 1 if isinstance(term, CoupledTerm) else len(z)

    def along(direction: np.ndarray) -> Slopes:
        def slopes(t: np.ndarray) -> np.ndarray:
            value, slope, H = jax.device_get(
                row_derivatives(term, f := to_device(z + by_row(t, z) * direction))
            )
            if isinstance(term, CoupledTerm):
                rate = np.asarray(_bend(term, f, to_device(direction)))
            else:
                rate = times(H, direction)
            found = np.where(by_row(np.isfinite(value), z), np.array([slope, rate], float), np.nan)
            return found.reshape(2, lines, -1)

        return slopes

    unit = lambda: rng.choice([-1, 1], z.shape) * rng.uniform(0.5, 1, z.shape)
    # The last bracket must still be several floats wide.
    least = 2.0 ** (_HALVINGS + 2) * np.finfo(term.share.dtype).eps * np.abs(z)
    return any(
        _jumps(along(np.maximum(reach * np.asarray(distance), least) * unit()), lines) for reach in _REACHES
    )


@np.errstate(invalid="ignore", over="ignore")
def _jumps(slopes: Slopes, lines: int) -> bool:
    """Bisection, towards the change in slope that the curvature does not explain."""
    low, high = np.full(lines, -0.93), np.full(lines, 1.0)
    left, right, size = slopes(low), slopes(high), lambda v: np.max(np.abs(v), 1)
    typical = np.median(np.nan_to_num(size(slopes(0 * low)[0])))
    scale = typical + np.fmax(np.fmin(size(left[0]), size(right[0])), 0)
    unexplained = lambda a, b, width: size(b[0] - a[0] - width[:, None] * (a[1] + b[1]) / 2)
    for _ in range(_HALVINGS):
        inner, width = slopes(middle := (low + high) / 2), (high - low) / 2
        # A half that leaves the loss's domain has nan, and is given up.
        below, above = (
            np.nan_to_num(unexplained(*ends, width), nan=-1) for ends in ((left, inner), (inner, right))
        )
        lower = below > above
        low, high = np.where(lower, low, middle), np.where(lower, middle, high)
        left, right = np.where(lower[:, None], left, inner), np.where(lower[:, None], inner, right)
    # A steep curve, or noise from autodiff, would change the slope just beside that place too.
    ends = (low, low - high, left), (high, high - low, right)
    beside = [size(slopes(t + k * step)[0] - at[0]) for t, step, at in ends for k in (1, 2, 3)]
    least = np.maximum(8 * np.max(beside, 0), _SLIGHT * (scale + size(left[0]) + size(right[0])))
    return bool(np.any(size(right[0] - left[0]) > least))


def is_at_an_edge(loss: DataTerm, z: np.ndarray, distance: Tensor) -> bool:
    """Whether the loss's domain ends just beside z."""
    step = 64 * np.finfo(z.dtype).eps * np.abs(z) + 1e-4 * np.min(np.asarray(distance))
    return not all(np.isfinite(float(mean_loss(loss, to_device(z + side * step)))) for side in (1, -1))
