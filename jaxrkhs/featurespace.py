"""A fit made again in the kernel's explicit features, where rounding in K has spoilt it.

K = ΦΦᵀ squares the spread of the features' scales, and at a small λ most of α lies in its null space. The
weights w in f = w·Φ have neither fault. They are the coefficients of a linear kernel's fit to Φ, with the
axes as its centres. Φ is thin, so float64 costs that fit little on any device.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.linalg

from .core.arrays import count_rows, to_device, working_dtype
from .core.compiling import is_staging
from .core.errors import TooLargeError
from .core.padding import padded_size, repeat_rows, size_for
from .core.wide import in_precision
from .kernels.base import Kernel
from .kernels.explicit import features, has_features
from .kernels.points import Points
from .kernels.standard import Linear
from .linalg.operators import NotFinite
from .objectives.diagnosis import Kind
from .objectives.penalties import Penalty
from .reporting import Fit, as_returned
from .solvers.solution import Status
from .solvers.stopping import allowance
from .solving import Options, solve
from .space.explicit import Explicit
from .space.function import Stack
from .task import Task

# From a kernel, X and centres to a task and its penalties, with the user's other arguments as they were.
Pose = Callable[[Any, np.ndarray, np.ndarray], tuple[Task, list[Penalty]]]
# Columns of zeros bring Φ to one of a few widths, which share their compiled code.
_FEWEST = 32


class _Frame(NamedTuple):
    """One kernel's features."""

    rows: np.ndarray  # At the points.
    span: np.ndarray  # At the points or centres that f is made of.
    basis: np.ndarray  # Orthonormal columns, of the weights that those allow.


def in_features(
    task: Task, padded: Task, chosen: Iterable[int], how: Options, pose: Pose | None
) -> list[Fit]:
    """The fits in the features for the chosen penalties; or none, if there are no such features to use."""
    space, spans = task.space, task.space.centers or task.space.points
    if not pose or space.layout or not isinstance(space.points[0], Points) or is_staging():
        return []
    if not all(has_features(kernel, points.values) for kernel, points in space.pairs):
        return []
    largest = min(float(np.finfo(working_dtype()).max), 1e100)
    with in_precision(np.float64):
        try:
            frames = [_frame(*pair, span, largest) for pair, span in zip(space.pairs, spans, strict=True)]
            ends = np.cumsum([0, *(frame.basis.shape[1] for frame in frames)]).tolist()
            own, table = list(map(slice, ends[:-1], ends[1:])), np.hstack([a.rows @ a.basis for a in frames])
            # With axes of these lengths, every coefficient has about the size of the predictions.
            lengths, extra = 1 / _scales(table), padded_size(max(ends[-1], _FEWEST)) - ends[-1]
            kernel = [Linear().on(columns) for columns in own] if space.listed else Linear()
            inner, Qs = pose(
                kernel, np.pad(table, ((0, 0), (0, extra))), np.diag(np.pad(lengths, (0, extra)))
            )
        except (TypeError, TooLargeError, NotFinite):  # The user's code needs float32, or Φ is too large.
            return []
        try:
            fits = solve(inner, inner.padded(how.memory), [Qs[i] for i in chosen], how)
        except TooLargeError:
            return []
        fits = jax.device_get([fit._replace(function=fit.function.alpha) for fit in fits])

    def adopt(fit: Fit) -> Fit:
        moved = (lengths * fit.function[: len(lengths)].T).T
        each = [moved[columns, j] for j, columns in enumerate(own)] if space.listed else [moved]
        parts, *rows = zip(*map(_function, space.kernels, spans, frames, each), strict=True)
        values, blur = (np.resize(np.stack(outputs, -1), padded.shape) for outputs in rows)
        b = padded.relative(fit.fitted.intercept + (0 if inner.origin is None else inner.origin))
        best, status = fit.outcome.best._replace(Ka=to_device(values), intercept=b), fit.outcome.status
        # The user's tolerance allows for the user's precision.
        required = np.maximum(fit.outcome.required, allowance(fit.survey, best.rounding))
        near = fit.kind == Kind.CONVEX and status in (Status.PRECISION, Status.STUCK) and best.gap <= required
        outcome = fit.outcome._replace(
            best=best, required=required, status=Status.CONVERGED if near else status
        )
        function = Stack(parts) if space.listed else parts[0]
        fit = Fit(outcome, fit.fitted._replace(intercept=b), function, fit.kind, fit.survey)
        return as_returned(fit, padded, blur)

    return list(map(adopt, fits))


def _frame(kernel: Kernel, points: Points, span: Points, largest: float) -> _Frame:
    def table(of: Points) -> np.ndarray:
        return np.asarray(features(kernel, repeat_rows(of.values, size_for(of))))[: count_rows(of)]

    rows, spanning = table(points), table(span)
    if not np.max(np.abs(np.vstack([rows, spanning]))) < largest:
        raise NotFinite
    scales, basis = _scales(spanning), np.eye(rows.shape[1])
    if span is not points and (rank := np.linalg.matrix_rank(spanning / scales, rtol=1e-12)) < len(basis):
        # With the largest features first, and pivoting, the small ones keep their digits.
        order = np.argsort(-scales)
        basis = scipy.linalg.qr(spanning.T[order], mode="economic", pivoting=True)[0]
        basis = basis[np.argsort(order), : max(rank, 1)]
    return _Frame(rows, spanning, basis)


def _scales(table: np.ndarray) -> np.ndarray:
    sizes = np.max(np.abs(table), 0)
    return np.where(sizes > 0, sizes, 1)


def _function(
    kernel: Kernel, span: Points, frame: _Frame, coordinates: np.ndarray
) -> tuple[Explicit, np.ndarray, np.ndarray]:
    """The function; its values at the points; and their likely error, whether they come from w or from α."""
    w, scales, eps = frame.basis @ coordinates, _scales(frame.span), float(np.finfo(working_dtype()).eps)
    # The least α that gives w, by iterative refinement.
    inverse, alpha, rest = np.linalg.pinv((frame.span / scales).T, rtol=1e-12) / scales, 0, w
    for _ in range(3):
        alpha = alpha + inverse @ rest
        rest = (w - frame.span.T.astype(np.longdouble) @ alpha).astype(float)
    blur = 4 * (eps * np.abs(frame.rows) @ np.abs(w) + np.abs(frame.rows @ rest))
    # Rounded towards 0, so that f stays on the cheaper side of any jump in Q.
    return Explicit(kernel, span, alpha, to_device(w * (1 - eps))), frame.rows @ w, blur
