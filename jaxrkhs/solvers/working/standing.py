"""Which rows have settled on a straight piece of their loss, and how safely."""

from typing import NamedTuple

import numpy as np
from jax import Array

from ...core import fetch, to_device
from ...objectives.prox import still
from ...objectives.search import line_search
from ...problem import RidgeProblem

# A slope lies on a straight piece if, to within this share of a typical slope, it holds over this share of
# the survey's distance.
_SAME_SLOPE, _LEAST_PIECE = 1e-3, 1e-2


class Standing(NamedTuple):
    margin: np.ndarray  # From the prediction to the end of the slope's piece; negative if it is off that.
    free: np.ndarray  # The rows whose slope is on no straight piece: at a kink, or where the loss curves.

    @property
    def unsettled(self) -> int:
        return int(np.sum(self.free | ~(self.margin >= 0)))

    def choose(self, size: int) -> np.ndarray:
        """The free rows, and then those with the least margin."""
        order = np.argsort(np.where(self.free, -np.inf, self.margin), kind="stable")
        return np.sort(order[:size]).astype(np.int32)


def standing(problem: RidgeProblem, z: Array, slope: Array) -> Standing:
    """Of rows with these predictions and slopes."""
    _, (z, slope, share, survey) = fetch((z, slope, problem.share, problem.survey))
    zeros = to_device(np.zeros_like(z))
    reached = lambda s: np.asarray(
        line_search(problem.loss, z, s, zeros, survey.slope, still(zeros))[1].point
    )
    low, high = (reached(slope + side * _SAME_SLOPE * survey.slope) for side in (-1, 1))
    margin = np.where(share > 0, np.minimum(high - z, z - low), np.inf)
    return Standing(margin, (high - low < _LEAST_PIECE * survey.distance) & (share > 0))
