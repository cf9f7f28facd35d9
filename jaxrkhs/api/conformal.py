"""`conformal`."""

from typing import Any

import jax
import numpy as np

from ..core import Batch, to_device
from ..core.checks import as_rows
from ..core.devices import on_one_device
from ..core.dtypes import in_float64_unless_traced
from ..fitting.folds import Folds
from ..inference.conformal.conformal import Conformal, as_level, rank_for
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
        folds: a count, for folds that `key` draws; or each row's fold, such as a group or a period.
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
    rank_for(level, len(rows := np.flatnonzero(split.whole)))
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

    held, fold, members = np.empty((len(split.whole), z[0].size)), np.empty(len(split.whole), int), {}
    for found in fold_fits(together):
        own, members[found.fold] = split.held[found.fold], found.member()
        held[own], fold[own] = found.held.reshape(len(own), -1), found.fold
    (solution,) = reported([fit], problem, settings)
    return Conformal(
        solution,
        level,
        Ensemble.of([members[k] for k in range(len(members))], solution),
        to_device(fold[rows], np.int32),
        None if numbers is None or probe.y is None else numbers.scored(held[rows], probe.y),
        classes and classes[0].scored(held[rows], classes[1]),
    )


def _as_table(y: Batch, rows: np.ndarray) -> np.ndarray | None:
    fields = [] if y is None else jax.tree.leaves(as_rows(y, "y"))
    return np.asarray(fields[0], float)[rows].reshape(len(rows), -1) if len(fields) == 1 else None
