"""Cross-validation. A fold is a fit with weight 0 on its held-out rows, so all folds share one K."""

from typing import Any

import numpy as np
from jax import Array

from ..core.arrays import to_device
from ..core.checks import as_count, make_rng
from ..inference.derivative import attach
from ..inference.optimum import Fitted, Optimum
from ..objectives.term import DataTerm, mean_loss
from ..problem.problem import Problem
from .criterion import Bias, Criterion, Fitter, Reading, Schedule, Setup, with_share
from .optimisers import resilient


class CrossValidation(Criterion):
    def __init__(self, setup: Setup, folds: Any) -> None:
        super().__init__(setup)
        share, n = np.asarray(self.learnt.problem.loss.share, float), self.learnt.problem.design.count
        splits = np.pad(
            _splits(folds, share[:n], make_rng(setup.settings.key)), [(0, 0), (0, 0), (0, len(share) - n)]
        )
        total = sum(share @ test for _, test in splits)
        self._parts = [
            (Fitter(setup, train), (setup.score, to_device(share * test / total))) for train, test in splits
        ]

    def __call__(self, theta: np.ndarray, bias: Bias) -> Reading:
        return self.fitted(theta, bias, _held_out, self._parts)

    def default(self, theta: np.ndarray, steps: int) -> Schedule:
        # The score's own standard error is about 1 / √n of it, so a small part of that is no gain.
        return Schedule(resilient(self.learnt, theta), 6, 0.03 / self.rows**0.5)


def _held_out(
    problem: Problem, optimum: Optimum, fitted: Fitted, data: tuple[DataTerm | None, Array]
) -> tuple[Array, Array]:
    fitted, (score, share) = attach(problem, optimum, fitted), data
    z = problem.design.matvec(fitted.alpha) + problem.basis(fitted.beta)
    held, seen = (
        mean_loss(with_share(score or problem.loss, w), z) for w in (share, problem.loss.share * share.sum())
    )
    return held, held - seen


def _splits(folds: Any, share: np.ndarray, rng: np.random.Generator) -> list[tuple[np.ndarray, np.ndarray]]:
    """Masks of the training and the held-out rows."""
    n, live = len(share), np.flatnonzero(share)
    if not np.iterable(folds) and not hasattr(folds, "split"):
        if (count := as_count(folds, "folds", least=2)) > len(live):
            raise ValueError(f"folds is {count}, but only {len(live)} rows have any weight. Use fewer folds.")
        fold = np.full(n, -1)
        fold[rng.permutation(live)] = np.arange(len(live)) % count
        return [(fold != k, fold == k) for k in range(count)]
    advice = "Pass a number, or a list of (train, test) pairs of rows such as list(KFold().split(X))."
    try:
        pairs = [(as_mask(train, n), as_mask(test, n)) for train, test in folds]
    except (TypeError, ValueError, IndexError) as error:
        raise ValueError(f"folds is not a list of splits of {n} rows ({error}). {advice}") from None
    if not pairs or any(
        (train & test).any() or not (share @ train and share @ test) for train, test in pairs
    ):
        raise ValueError(f"folds has a split whose two sides overlap, or of which one is empty. {advice}")
    return pairs


def as_mask(rows: Any, n: int) -> np.ndarray:
    if np.ndim(rows) != 1 or (np.asarray(rows).dtype != bool and len(np.unique(rows)) < len(rows)):
        raise ValueError("rows must be distinct row numbers, or a boolean mask")
    mask = np.zeros(n, bool)
    mask[np.asarray(rows)] = True
    return mask
