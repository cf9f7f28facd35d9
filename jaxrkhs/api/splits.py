"""The argument `folds` of `cross_predict` and `conformal`."""

import numpy as np

from ..core import Batch
from ..core.batches import warn_if_misaligned
from ..core.checks import first_bad_row, is_missing, make_rng
from ..fitting.folds import Split
from ..problem import Problem
from ..tuning.holdout import count_samples, random_folds
from .arguments import Arguments

_ADVICE = "Pass a count, or each row's fold: a group, a period or a number."


def read_folds(folds: Batch, problem: Problem, arguments: Arguments) -> Split:
    share = np.asarray(problem.loss.terms[0].share, float)[: count_samples(problem)]
    if np.isscalar(folds) or getattr(folds, "shape", None) == ():
        labels = random_folds(np.asarray(folds).item(), share, make_rng(arguments.key))
    else:
        warn_if_misaligned(X=arguments.X, folds=folds)
        labels = _as_labels(folds, len(share))
    try:
        names, fold = np.unique(labels, return_inverse=True)
    except TypeError:
        raise TypeError("folds mixes labels of several types. Convert them all with astype(str).") from None
    if len(live := np.unique(fold[share > 0])) < 2:
        raise ValueError(
            f"folds puts every row{' that has any weight' * (not share.all())} in fold {names[live[0]]}, "
            "which leaves that fold no training rows. Use at least two folds."
        )
    held = np.split(np.argsort(fold, kind="stable"), np.cumsum(np.bincount(fold))[:-1])
    return Split(share, held, list(map(str, names)))


def _as_labels(folds: Batch, n: int) -> np.ndarray:
    try:
        labels = np.asarray(folds)
    except ValueError:  # Such as (train, test) pairs.
        labels = np.empty(())
    if labels.shape not in ((n,), (n, 1)):
        found = f"has shape {labels.shape}" if labels.ndim else f"is a {type(folds).__name__}"
        raise ValueError(f"folds {found}, but X has {n} rows. {_ADVICE}")
    if (row := first_bad_row(is_missing(labels))) is not None:
        raise ValueError(f"folds has no value in row {row}. Give every row a fold.")
    return labels.ravel()
