"""A fit made again in the kernel's explicit features, where rounding in K has spoilt it.

K = ΦΦᵀ squares the spread of the features' scales, and at a small λ most of α lies in its null space. The
weights w in f = w·Φ have neither fault. They are the coefficients of a linear kernel's fit to Φ, with the
axes as its centres. Φ is thin, so float64 costs that fit little on any device.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import scipy.linalg

from ..core import count_rows, in_precision, is_eager, to_device, working_dtype
from ..core.errors import TooLargeError
from ..core.padding import padded_size, repeat_rows, size_for
from ..kernels import Kernel, Linear, Points
from ..kernels.explicit import features, has_features
from ..objectives.penalties import Penalty, tabulate
from ..objectives.probe.diagnosis import Kind
from ..objectives.term import DataTerm, mean_loss
from ..operators.span import NotFinite
from ..problem import Problem, Status
from ..solvers.stopping import Settings, allowance
from ..space.explicit import Explicit
from ..space.function import Function
from ..space.stack import Stack
from .arguments import Arguments
from .rounding import Fit, as_returned
from .solving import solve

# Columns of zeros bring Φ to one of a few widths, which share their compiled code.
_FEWEST = 32
# At a hard margin, rows sit on a kink and any rounding costs more than tol. A larger f moves them off it.
_STRETCHES = (1e-10, 1e-8, 1e-6, 2e-5, 3e-4, 1e-2, 0.3)


class _Frame(NamedTuple):
    """One kernel's features."""

    rows: np.ndarray  # At the points.
    spanning: np.ndarray  # At the points or centres that f is made of.
    basis: np.ndarray  # Orthonormal columns, of the weights that those allow.


def in_features(
    problem: Problem, padded: Problem, chosen: Iterable[int], settings: Settings, arguments: Arguments | None
) -> list[Fit]:
    """The fits in the features for the chosen penalties; or none, if there are no such features to use."""
    design = problem.design
    if not arguments or problem.frame or not design.is_local or not is_eager(problem):
        return []
    if not all(has_features(kernel, points.values) for kernel, points in design.pairs):
        return []
    largest = min(float(np.finfo(working_dtype()).max), 1e100)
    with in_precision(np.float64):
        try:
            frames = list(map(partial(_frame, largest), design.kernels, design.points, design.generators))
            ends = np.cumsum([0, *(frame.basis.shape[1] for frame in frames)]).tolist()
            own, table = list(map(slice, ends[:-1], ends[1:])), np.hstack([a.rows @ a.basis for a in frames])
            # With axes of these lengths, every coefficient has about the size of the predictions.
            lengths, extra = 1 / _scales(table), padded_size(max(ends[-1], _FEWEST)) - ends[-1]
            inner = arguments._replace(
                kernel=[Linear().on(columns) for columns in own] if design.listed else Linear(),
                X=np.pad(table, ((0, 0), (0, extra))),
                centers=np.diag(np.pad(lengths, (0, extra))),
                penalties=[arguments.penalties[i] for i in chosen],
            ).pose()
        except (TypeError, TooLargeError, NotFinite):  # The user's code needs float32, or Φ is too large.
            return []
        try:
            fits = solve(inner, roomy := inner.padded(settings.memory), settings)
        except TooLargeError:
            return []

    def adopt(fit: Fit, Q: Penalty, stretch: float, plain: bool = False) -> Fit:
        moved = (lengths * ((1 + stretch) * np.asarray(fit.function.alpha))[: len(lengths)].T).T
        each = [moved[columns, j] for j, columns in enumerate(own)] if design.listed else [moved]
        found = map(partial(_function, plain), design.kernels, design.generators, frames, each)
        parts, *rows = zip(*found, strict=True)
        values, error = (np.resize(np.stack(outputs, -1), padded.loss.shape) for outputs in rows)
        with in_precision(np.float64):
            fit = jax.device_get(fit._replace(function=None))
            fit = _stretched(fit, roomy.loss, Q, 1 + stretch) if stretch else fit
        b = padded.relative(fit.intercept + (0 if inner.origin is None else inner.origin))
        # The user's tolerance allows for the user's precision.
        (best, status, _, required, *_), function = fit.outcome, Stack(parts) if design.listed else parts[0]
        required = np.maximum(required, allowance(fit.survey, best.rounding))
        if fit.kind == Kind.CONVEX and status in (Status.PRECISION, Status.STUCK) and best.gap <= required:
            status = Status.CONVERGED
        # The objective, and the losses at the predictions, are rounded to that precision too.
        rounding = best.rounding * (np.finfo(working_dtype()).eps / np.finfo(np.float64).eps)
        returned = {"Ka": to_device(values), "beta": b[None], "rounding": rounding}
        fit = fit.revised(returned, required=required, status=status)
        fit = fit._replace(function=function, intercept=b, unresolved=0)
        return as_returned(fit, padded._replace(lost=()), error)  # This fit saw all the digits of y.

    def best_form(fit: Fit, Q: Penalty) -> Fit:
        # Rounding in α could take the norm across a jump in Q.
        with in_precision(np.float64):
            near = tabulate(Q, float(fit.norm) * np.array([1, 1.001]))
        if near[1] <= 1.01 * near[0] and (plain := adopt(fit, Q, 0, plain=True)).converged:
            return plain
        if (held := adopt(fit, Q, 0)).converged or not fit.converged:
            return held
        return next((new for stretch in _STRETCHES if (new := adopt(fit, Q, stretch)).converged), held)

    return list(map(best_form, fits, inner.penalties))


def _stretched(fit: Fit, loss: DataTerm, Q: Penalty, factor: float) -> Fit:
    """The fit's numbers, with f + b larger by this factor."""
    best, norm = fit.outcome.best, factor * fit.norm
    mean = mean_loss(loss, to_device(factor * (best.Ka + best.beta)))
    objective = np.asarray(mean) + tabulate(Q, [norm])[0]
    gap = best.gap + np.maximum(objective - fit.objective, 0)
    status = Status.PRECISION if gap > fit.outcome.required else fit.outcome.status
    fit = fit.revised({"objective": objective, "gap": gap}, status=status)
    return fit._replace(intercept=factor * fit.intercept, norm=norm, objective=objective)


def _frame(largest: float, kernel: Kernel, points: Points, generators: Points) -> _Frame:
    def table(of: Points) -> np.ndarray:
        return np.asarray(features(kernel, repeat_rows(of.values, size_for(of))))[: count_rows(of)]

    rows, spanning = table(points), table(generators)
    if not np.max(np.abs(np.vstack([rows, spanning]))) < largest:
        raise NotFinite
    scales, basis = _scales(spanning), np.eye(rows.shape[1])
    # The penalty alone keeps w in the span of the points, but it may be 0 and the columns collinear.
    full = min(spanning.shape) if generators is points else len(basis)
    if (rank := np.linalg.matrix_rank(spanning / scales, rtol=1e-12)) < full:
        # With the largest features first, and pivoting, the small ones keep their digits.
        order = np.argsort(-scales)
        basis = scipy.linalg.qr(spanning.T[order], mode="economic", pivoting=True)[0]
        basis = basis[np.argsort(order), : max(rank, 1)]
    return _Frame(rows, spanning, basis)


def _scales(table: np.ndarray) -> np.ndarray:
    sizes = np.max(np.abs(table), 0)
    return np.where(sizes > 0, sizes, 1)


def _function(
    plain: bool, kernel: Kernel, generators: Points, frame: _Frame, coordinates: np.ndarray
) -> tuple[Function, np.ndarray, np.ndarray]:
    """The function; its values at the points; and their likely error, whether they come from w or from α.

    With `plain`, it is an ordinary `Function` if α in the working precision keeps three digits of it.
    """
    w, eps = frame.basis @ coordinates, float(np.finfo(working_dtype()).eps)
    alpha, error = min(_expansions(frame, w), key=lambda pair: pair[1].max())
    terms = np.abs(frame.spanning).T @ np.abs(alpha)
    slip = 2 * eps * terms  # In w, when it is summed from α.
    values, rough = frame.rows @ w, np.abs(frame.rows) @ slip + 4 * error
    spoils_norm = np.sum(slip * terms) > 1e-3 * np.sum(w**2)
    if plain and not spoils_norm and rough.max() <= 1e-3 * np.abs(values).max():
        return Function(kernel, generators, to_device(alpha)), values, rough
    noise = 4 * (eps * np.abs(frame.rows) @ np.abs(w) + error)
    # Rounded towards 0, so that f stays on the cheaper side of any jump in Q.
    return Explicit(kernel, generators, alpha, to_device(w * (1 - eps))), values, noise


def _expansions(frame: _Frame, w: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Coefficients α that give about w, each with the error of its predictions.

    Matching the weights of the smallest features can take so large an α that its rounding spoils the rest.
    """
    scales = _scales(frame.spanning)
    order = np.argsort(-scales)
    levels = np.floor(np.log10(scales[order[0]] / scales[order]))
    for level in [levels[-1], *np.unique(levels[(levels > 2) & (levels < levels[-1])])[::-1]]:
        own = order[levels <= level]
        inverse = np.linalg.pinv((frame.spanning / scales)[:, own].T, rtol=1e-12) / scales[own]
        alpha, rest = np.zeros((len(frame.spanning), *w.shape[1:])), w
        for _ in range(3):  # Iterative refinement.
            alpha = alpha + inverse @ rest[own]
            rest = (w - frame.spanning.T.astype(np.longdouble) @ alpha).astype(float)
        if level < levels[-1] and np.linalg.norm(rest) > 1e-5 * np.linalg.norm(w):
            return
        yield alpha, (error := np.abs(frame.rows @ rest))
        if error.max() <= max(np.finfo(working_dtype()).eps, 1e-13) * np.abs(frame.rows @ w).max():
            return
