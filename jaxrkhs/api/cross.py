"""`cross_predict`."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..core import Batch, Tensor, by_row, in_callers_precision, to_device
from ..core.checks import is_coarse
from ..core.devices import on_one_device
from ..core.dtypes import in_float64_unless_traced
from ..fitting.folds import Folds
from ..kernels import Kernels
from ..objectives.losses import LossLike
from ..objectives.penalties import PenaltyLike
from .fit import held_in_folds, pose_concrete, read_call
from .report import fold_fits
from .splits import read_folds


@on_one_device
@in_float64_unless_traced
def cross_predict(
    kernel: Kernels,
    X: Batch,
    y: Batch,
    *,
    loss: LossLike,
    penalties: Iterable[PenaltyLike],
    folds: Batch = 10,
    **options: Any,
) -> Tensor:
    """For each penalty, each row's prediction by the fit that leaves its fold out. All the fits share one K.

    Each solves `rk.fit`'s problem on the other rows. If any misses `tol`, a `ConvergenceWarning` says so.

    Args:
        folds: a count, for folds that `key` draws, with the copies of a row in one; each row's label, such
            as a group; (train, test) pairs of rows; or a scikit-learn splitter.
        options: those of `fit`, except `init`. With `observe`, the predictions are of what it observes.

    Returns:
        An array of shape (penalties, n), or (penalties, n, c) with c outputs. A row that is never held out
        has NaN, and one that several folds hold out has the mean of their predictions.
    """
    if options.get("init") is not None:
        raise TypeError("init could carry the held-out rows into their own predictions. Leave it out.")
    arguments, settings = read_call(kernel, X, y, loss, penalties, options)
    split = read_folds(folds, problem := pose_concrete("cross_predict", arguments), arguments)
    result = np.zeros((len(problem.penalties), len(split.whole), *problem.loss.terms[0].shape[1:]))
    for fit in fold_fits(Folds(held_in_folds(problem, arguments, settings, split), settings, split)):
        result[fit.penalty, split.held[fit.fold]] += fit.held
    counts = np.bincount(np.concatenate(split.held), minlength=len(split.whole))
    result /= by_row(np.where(counts, counts, np.nan), result[0])
    # As a solution's predictions do, they stay in float64 if an offset takes up the digits.
    with in_callers_precision():
        return result if any(map(is_coarse, result[:, counts > 0])) else to_device(result)
