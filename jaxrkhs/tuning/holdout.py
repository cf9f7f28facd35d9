"""Parts of the data: a subset to tune on, and the folds of cross-validation.

A fold is a fit with weight 0 on its held-out rows, so all folds share one K.
"""

from typing import Any

import numpy as np
from jax import Array

from ..core import Batch, Key, PyTree, to_device
from ..core.checks import as_count, make_rng
from ..core.padding import take
from ..inference.derivative import attach
from ..inference.optimum import Fitted, Optimum
from ..objectives.coupled import CoupledTerm
from ..objectives.term import DataTerm, mean_loss
from ..objectives.terms import each_term
from ..problem import Problem
from .criterion import Bias, Criterion, Fitter, Reading, Schedule, Setup, predictions
from .optimisers import resilient

FOLDS, GUIDING_FOLDS = 5, 2  # By default; and to choose a start for the joint criterion.


class CrossValidation(Criterion):
    def __init__(self, setup: Setup, folds: Batch) -> None:
        super().__init__(setup)
        share, splits = _padded_splits(self.learnt.problem, folds, setup.settings.key)
        total = sum(share @ test for _, test in splits)
        scoring = lambda test: (setup.score, to_device(share * test / total))
        self._parts = [(Fitter(setup, train), scoring(test)) for train, test in splits]

    def __call__(self, theta: np.ndarray, bias: Bias) -> Reading:
        return self.fitted(theta, bias, _held_out, self._parts)

    def default(self, theta: np.ndarray, steps: int) -> Schedule:
        # The score's own standard error is about 1 / √n of it, so a small part of that is no gain.
        return Schedule(resilient(self.learnt, theta), 6, 0.03 / self.rows**0.5)


def _held_out(problem: Problem, optimum: Optimum, fitted: Fitted, data: PyTree) -> tuple[Array, Array]:
    fitted, (score, share) = attach(problem, optimum, fitted), data
    main, z = next(iter(each_term(problem.loss, predictions(problem, optimum, fitted))))
    mean = lambda weights: mean_loss((score or main).with_share(weights), z)
    held, seen = mean(share), mean(main.share * share.sum())
    return held, held - seen


def for_folds(problem: Problem, score: Any, folds: Batch, key: Key) -> tuple[Problem, Any]:
    """With any loss that ties rows together made ready to see only the rows of a fold."""
    main, *others = problem.loss.terms
    if not any(isinstance(term, CoupledTerm) for term in (main, score)):
        return problem, score
    share, splits = _padded_splits(problem, folds, key)
    sizes = np.count_nonzero(splits * share, 2).ravel().tolist()
    main, score = (term.for_sizes(sizes) if isinstance(term, CoupledTerm) else term for term in (main, score))
    return problem._replace(loss=problem.loss.with_terms([main, *others])), score


def _padded_splits(problem: Problem, folds: Batch, key: Key) -> tuple[np.ndarray, np.ndarray]:
    """The shares of the rows of X, and two masks of them for each fold."""
    share = np.asarray(problem.loss.terms[0].share, float)
    n = min(len(share), problem.design.samples)
    return share, np.pad(_splits(folds, share[:n], make_rng(key)), ((0, 0), (0, 0), (0, len(share) - n)))


def random_folds(count: object, share: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each row's fold. Those that have a share are divided evenly."""
    live, count = np.flatnonzero(share), as_count(count, "folds", least=2)
    if count > len(live):
        raise ValueError(f"folds is {count}, but only {len(live)} rows have any weight. Use fewer folds.")
    fold = np.arange(len(share)) % count
    fold[rng.permutation(live)] = np.arange(len(live)) % count
    return fold


def _splits(folds: Batch, share: np.ndarray, rng: np.random.Generator) -> list[tuple[np.ndarray, np.ndarray]]:
    """Masks of the training and the held-out rows."""
    n = len(share)
    if not np.iterable(folds) and not hasattr(folds, "split"):
        fold = random_folds(folds, share, rng)
        return [(fold != k, fold == k) for k in range(fold.max() + 1)]
    advice = "Pass a number, or a list of (train, test) pairs of rows such as list(KFold().split(X))."
    try:
        pairs = [(as_mask(train, n), as_mask(test, n)) for train, test in folds]
    except (TypeError, ValueError, IndexError) as error:
        raise ValueError(f"folds is not a list of splits of {n} rows ({error}). {advice}") from None
    is_sound = lambda train, test: not (train & test).any() and share @ train and share @ test
    if not pairs or not all(is_sound(*pair) for pair in pairs):
        raise ValueError(f"folds has a split whose two sides overlap, or of which one is empty. {advice}")
    return pairs


def as_mask(rows: Batch, n: int) -> np.ndarray:
    if np.ndim(rows) != 1 or (np.asarray(rows).dtype != bool and len(np.unique(rows)) < len(rows)):
        raise ValueError("rows must be distinct row numbers, or a boolean mask")
    mask = np.zeros(n, bool)
    mask[np.asarray(rows)] = True
    return mask


def count_samples(problem: Problem) -> int:
    """The rows of X, with any padding."""
    return min(problem.loss.terms[0].shape[0], problem.design.size)


def subset_rows(problem: Problem, subset: Batch, rng: np.random.Generator) -> np.ndarray | None:
    if subset is None:
        return None
    share = np.asarray(problem.loss.terms[0].share, float)[: count_samples(problem)]
    if not np.iterable(subset):
        rows = np.sort(rng.permutation(np.flatnonzero(share))[: as_count(subset, "subset", least=2)])
    else:
        try:
            rows = np.flatnonzero(as_mask(subset, len(share)))
        except (ValueError, IndexError) as error:
            raise ValueError(f"subset is not a choice among {len(share)} rows ({error}).") from None
    if not share[rows].any():
        raise ValueError("subset has no row with any weight. Pass a number of rows, or other rows.")
    return rows


def take_subset(
    problem: Problem, score: Any, rows: np.ndarray, part: float
) -> tuple[Problem, DataTerm | None]:
    """The problem and the score on those rows, whose share of the whole is `part`."""
    share = to_device(np.asarray(problem.loss.share, float)[rows] / part)
    narrow = lambda loss: loss.replace_rows(share, lambda tree: take(tree, rows))
    design = problem.design.among(rows)
    sample = Problem(design, narrow(problem.loss), problem.basis.take(rows), problem.penalties)
    return sample.on(design), score and narrow(score)
