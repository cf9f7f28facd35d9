"""`conformal`."""

from typing import Any

import jax
import numpy as np

from ..core import Batch, to_device
from ..core.checks import as_rows
from ..core.devices import on_one_device
from ..core.dtypes import in_float64_unless_traced
from ..fitting.folds import Folds, as_member
from ..inference.conformal.conformal import Conformal, as_level, require_rows
from ..inference.conformal.meaning import Probe, as_classes, as_numbers
from ..inference.ensemble import Ensemble
from ..kernels import Kernels
from ..objectives.losses import LossLike
from ..objectives.penalties import PenaltyLike
from ..objectives.terms import each_term
from .fit import fits_of, held_in_folds, pose_concrete, read_call, reported
from .report import fold_fits
from .splits import read_folds


class UnclearLoss(ValueError):
    """The loss can be minimised, but gives no residual and no margin."""


@on_one_device
@in_float64_unless_traced
def conformal(
    kernel: Kernels,
    X: Batch,
    y: Batch,
    *,
    loss: LossLike,
    penalty: PenaltyLike,
    level: float = 0.9,
    folds: Batch = 10,
    **options: Any,
) -> Conformal:
    """The fit, with intervals or sets of classes for the y of new rows, by CV+ from one K.

    If the rows and the new one are exchangeable, they hold its y with a probability of about `level`, on
    average over x. If several outputs predict one y, as quantiles do, the width follows the outermost two.

    Args:
        folds: as in `cross_predict`. Hold out what new rows will be: whole groups, or later times.
        options: those of `fit`, except `observe`. Weights shape the fits, but every row that has any counts
            once towards the level.

    Returns:
        A `Conformal`, with `.solution`, `.interval(X)` for numbers, and `.sets(X)` for classes.
    """
    level, (arguments, settings) = as_level(level), read_call(kernel, X, y, loss, [penalty], options)
    if arguments.observe is not None:
        raise TypeError(
            "observe makes y something other than f's values, which the intervals are for. Pass such rows in "
            "terms=[rk.Term(...)], or use rk.posterior."
        )
    split = read_folds(folds, problem := pose_concrete("conformal", arguments), arguments)
    rows, fold = np.flatnonzero(split.whole), np.full(len(split.whole), -1)
    for k, own in enumerate(split.held):
        fold[own] = k  # A row has one score, however often it is held out.
    scored = fold[rows] >= 0
    require_rows(level, int(scored.sum()))
    together = Folds(problem := held_in_folds(problem, arguments, settings, split), settings, split)
    (fit,) = fits_of(problem, together.padded, settings, options.get("init"), together.built)

    (term, z), *_ = each_term(together.padded.loss, np.asarray(fit.z, float))
    probe = Probe(term, rows, _as_table(y, rows), z[rows].reshape(len(rows), -1))
    classes = as_classes(probe, numbers := as_numbers(probe))
    if not (numbers or classes) and probe.y is not None and not np.ptp(probe.y, 0).any():
        raise ValueError("y is the same in every row, so it has no errors to learn from. Check the column.")
    if not (numbers or classes):
        raise UnclearLoss(
            "loss does not show how f predicts y. For intervals, y must be one array of numbers, and the "
            "loss least where f is y, log y or logit y. For sets, each row's loss must favour one "
            "output, or one sign of f. Transform y so; or take rk.cross_predict, and a score of your own."
        )

    held, members = np.empty((len(split.whole), z[0].size)), {}
    for found in fold_fits(together):
        own, members[found.fold] = split.held[found.fold], found.member()
        last = fold[own] == found.fold
        held[own[last]] = found.held.reshape(len(own), -1)[last]
    if split.skips_rows:
        # Such folds' models are stale by the time of a new row. Their errors go round the whole fit.
        members, fold = {0: as_member(fit)}, np.zeros_like(fold)
    (solution,) = reported([fit], problem, settings)
    return Conformal(
        solution,
        level,
        Ensemble.of([members[k] for k in range(len(members))], solution),
        to_device(fold[rows[scored]], np.int32),
        None if numbers is None or probe.y is None else numbers.scored(held[rows[scored]], probe.y[scored]),
        classes and classes[0].scored(held[rows[scored]], classes[1][scored]),
    )


def _as_table(y: Batch, rows: np.ndarray) -> np.ndarray | None:
    fields = [] if y is None else jax.tree.leaves(as_rows(y, "y"))
    return np.asarray(fields[0], float)[rows].reshape(len(rows), -1) if len(fields) == 1 else None
