"""The argument `folds` of `tune`, `cross_predict` and `conformal`."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ..core import Batch
from ..core.batches import has_fields, require_aligned
from ..core.checks import as_count, first_bad_row, is_missing, make_rng
from ..core.copies import Repeats
from ..kernels import as_kernel, prepare
from ..problem import Problem
from ..problem.split import Split
from ..tuning.holdout import as_mask, count_samples
from .arguments import Arguments

_ADVICE = "Pass a count, each row's label, (train, test) pairs of rows, or a scikit-learn splitter."


def read_folds(folds: Batch, problem: Problem, arguments: Arguments, rows: np.ndarray | None = None) -> Split:
    """Of all the rows of X, or only of `rows`."""
    share = np.asarray(problem.loss.terms[0].share, float)[: count_samples(problem)]
    if rows is not None:
        share = share * as_mask(rows, len(share))
    if is_count(folds):
        split = _by_label(_drawn(np.asarray(folds).item(), share, problem, arguments), share)
    elif hasattr(folds, "get_n_splits") or (hasattr(folds, "split") and not np.iterable(folds)):
        split = _by_pairs(_splitters_pairs(folds, arguments.y, len(share)), share)
    elif isinstance(folds, Sequence) and len(folds) and _is_pair(folds[0]):
        split = _by_pairs(folds, share)
    else:
        require_aligned(X=arguments.X, folds=folds)
        split = _by_label(_as_labels(folds, len(share)), share)
    return split if rows is None else split.among(rows)


def is_count(folds: Batch) -> bool:
    return np.isscalar(folds) or getattr(folds, "shape", None) == ()


def _drawn(count: object, share: np.ndarray, problem: Problem, arguments: Arguments) -> np.ndarray:
    """Each row's fold. Those that have a share are divided evenly, and copies of a row stay together."""
    live, count = np.flatnonzero(share), as_count(count, "folds", least=2)
    if count > len(live):
        raise ValueError(f"folds is {count}, but only {len(live)} rows have any weight. Use fewer folds.")
    original = np.arange(len(live))
    if arguments.y is not None and not problem.design.is_shared:
        ranks = Repeats.of(list(_points(arguments)), _fields(arguments.y), share).observations()
        _, first, inverse = np.unique(ranks, return_index=True, return_inverse=True)
        original = first[inverse] if len(first) > 1 else original
    originals, fold = live[np.unique(original)], np.arange(len(share)) % count
    fold[make_rng(arguments.key).permutation(originals)] = np.arange(len(originals)) % count
    fold[live] = fold[live[original]]
    return fold


def _points(arguments: Arguments) -> Iterator[Any]:
    """As much of X as each kernel reads."""
    X, kernels = arguments.X, arguments.kernel
    for kernel in map(as_kernel, kernels if isinstance(kernels, list | tuple) else [kernels]):
        plain = isinstance(X, np.ndarray) and X.dtype.kind in "biuf" and not kernel._encodes()
        parts: Any = [X] if plain else prepare(kernel, X)[1][:2]
        for part in parts:
            if getattr(part, "ndim", 0) == 2 and not kernel._encodes():
                yield [np.asarray(part)[:, j] for j in sorted(kernel._positions_read(np.shape(part)[1]))]
            else:
                yield part


def _fields(y: Batch) -> list[np.ndarray]:
    y = {place: y[name] for place, name in enumerate(y.columns)} if hasattr(y, "columns") else y
    arrays = map(np.asarray, jax.tree.leaves(y, is_leaf=lambda own: not has_fields(own)))
    return [own.astype(str) if own.dtype == object else own for own in arrays]


def _by_label(labels: np.ndarray, share: np.ndarray) -> Split:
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
    return Split(share, held, held, list(map(str, names)))


def _as_labels(folds: Batch, n: int) -> np.ndarray:
    try:
        labels = np.asarray(folds)
    except ValueError:  # Such as one pair that is not in a list.
        labels = np.empty(())
    if labels.shape not in ((n,), (n, 1)):
        found = f"has shape {labels.shape}" if labels.ndim else f"is a {type(folds).__name__}"
        raise ValueError(f"folds {found}, but X has {n} rows. {_ADVICE}")
    if (row := first_bad_row(is_missing(labels))) is not None:
        raise ValueError(f"folds has no value in row {row}. Give every row a fold.")
    return labels.ravel()


def _is_pair(item: Any) -> bool:
    return isinstance(item, list | tuple) and len(item) == 2 and all(np.ndim(side) == 1 for side in item)


def _splitters_pairs(splitter: Any, y: Batch, n: int) -> list[Any]:
    targets = fields[0] if len(fields := [] if y is None else _fields(y)) == 1 else None
    try:
        return list(splitter.split(np.zeros((n, 1)), targets))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"folds is a {type(splitter).__name__} that cannot split these rows ({error}). If it needs "
            "groups or classes, pass list(folds.split(X, classes, groups)), or the groups themselves."
        ) from None


def _by_pairs(pairs: Sequence[Any], share: np.ndarray) -> Split:
    n, held, unseen = len(share), [], []
    for k, pair in enumerate(pairs):
        try:
            train, test = (as_mask(side, n) for side in pair)
        except (TypeError, ValueError, IndexError) as error:
            raise ValueError(f"folds is not a list of splits of {n} rows ({error}). {_ADVICE}") from None
        if (train & test).any() or not (share @ train and test.any()):
            raise ValueError(
                f"folds has a split, number {k}, whose two sides overlap, or of which one is empty. Give "
                "each some rows to train on, and others to test."
            )
        held.append(np.flatnonzero(test))
        unseen.append(np.flatnonzero(~train))
    if not any(share[rows].any() for rows in held):
        raise ValueError(f"folds holds out no row that has any weight. {_ADVICE}")
    return Split(share, held, unseen, list(map(str, range(len(held)))))
