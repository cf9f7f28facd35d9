"""Parts of the data: a subset to tune on, and the folds of cross-validation.

A fold is a fit with weight 0 on its held-out rows, so all folds share one K.
"""

from functools import partial
from typing import Any

import numpy as np
from jax import Array

from ..core import Batch, PyTree, to_device
from ..core.checks import as_count
from ..core.padding import take
from ..inference.derivative import attach
from ..inference.optimum import Fitted, Optimum
from ..objectives.coupled import CoupledTerm
from ..objectives.term import DataTerm, mean_loss
from ..objectives.terms import each_term
from ..problem import Problem
from ..problem.split import Split
from .criterion import Bias, Criterion, Fitter, Reading, Schedule, Setup, predictions
from .optimisers import resilient

FOLDS, GUIDING_FOLDS = 5, 2  # By default; and to choose a start for the joint criterion.


class CrossValidation(Criterion):
    def __init__(self, setup: Setup, split: Split) -> None:
        super().__init__(setup)
        share, splits = _masks(self.learnt.problem, split)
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


def for_folds(problem: Problem, score: Any, split: Split) -> tuple[Problem, Any]:
    """With any loss that ties rows together made ready to see only the rows of a fold."""
    main, *others = problem.loss.terms
    if not any(isinstance(term, CoupledTerm) for term in (main, score)):
        return problem, score
    share, splits = _masks(problem, split)
    sizes = np.count_nonzero(splits * share, 2).ravel().tolist()
    main, score = (term.for_sizes(sizes) if isinstance(term, CoupledTerm) else term for term in (main, score))
    return problem._replace(loss=problem.loss.with_terms([main, *others])), score


def _masks(problem: Problem, split: Split) -> tuple[np.ndarray, np.ndarray]:
    """The shares of the rows of X with their padding, and for each fold the rows to fit and to score."""
    share = np.asarray(problem.loss.terms[0].share, float)
    real, mask = np.arange(len(share)) < len(split.whole), partial(as_mask, n=len(share))
    masks = [(real & ~mask(out), mask(held)) for out, held in zip(split.unseen, split.held, strict=True)]
    return share, np.array([(train, test) for train, test in masks if share @ test])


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
