"""A part of the data to tune on."""

import dataclasses
from typing import Any

import numpy as np

from ..core.arrays import to_device
from ..core.checks import as_count
from ..core.padding import take
from ..objectives.term import DataTerm
from ..problem.problem import Problem
from .holdout import as_mask


def take_subset(
    problem: Problem, score: DataTerm | None, subset: Any, rng: np.random.Generator
) -> tuple[Problem, DataTerm | None, float]:
    """The problem and the score on those rows, and the rows' share of the whole."""
    if subset is None:
        return problem, score, 1.0
    share = np.asarray(problem.loss.share, float)
    if not np.iterable(subset):
        rows = np.sort(rng.permutation(np.flatnonzero(share))[: as_count(subset, "subset", least=2)])
    else:
        try:
            rows = np.flatnonzero(as_mask(subset, len(share)))
        except (ValueError, IndexError) as error:
            raise ValueError(f"subset is not a choice among {len(share)} rows ({error}).") from None
    if not (part := float(share[rows].sum())):
        raise ValueError("subset has no row with any weight. Pass a number of rows, or other rows.")
    narrow = lambda loss: loss.replace_rows(to_device(share[rows] / part), lambda tree: take(tree, rows))
    design = dataclasses.replace(
        problem.design, points=take(problem.design.points, rows), count=np.int32(len(rows))
    )
    sample = Problem(design, narrow(problem.loss), take(problem.basis, rows), problem.penalties)
    return sample, score and narrow(score), part
