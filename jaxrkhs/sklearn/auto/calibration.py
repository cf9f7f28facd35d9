"""Probabilities from scores: temperature scaling, with a bias for each class."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax


class Calibration(NamedTuple):
    slope: float
    bias: np.ndarray

    @classmethod
    def of(cls, scores: np.ndarray, classes: np.ndarray, weights: np.ndarray) -> "Calibration":
        """The most likely one, given each row's scores by a fit that left it out."""
        scores = _each_class(scores)
        (n, c), size = scores.shape, float(np.std(scores - scores.mean(0))) or 1.0
        # As in Platt's method, each class is credited with one mistake, so separable ones stay finite.
        doubt = 1 / (np.bincount(classes, minlength=c)[classes, None] + 2.0)
        truth = np.eye(c)[classes]
        truth, z = truth + doubt * ((1 - truth) / (c - 1) - truth), (scores - scores.mean(0)) / size

        def cost(theta: np.ndarray) -> tuple[float, np.ndarray]:
            logs = log_softmax(theta[0] * z + theta[1:], 1)
            slopes = weights[:, None] * (np.exp(logs) - truth) / n
            return -weights @ np.sum(truth * logs, 1) / n, np.append(np.sum(slopes * z), slopes.sum(0))

        # Scores that tell nothing lean the wrong way when held out, and must not be turned round.
        bounds = [(0, None), *[(None, None)] * c]
        slope, *bias = minimize(cost, np.zeros(c + 1), jac=True, bounds=bounds, tol=1e-12).x
        return cls(slope / size, bias - slope / size * scores.mean(0))

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        """The logarithms of the probabilities."""
        return log_softmax(self.slope * _each_class(scores) + self.bias, 1)


def _each_class(scores: np.ndarray) -> np.ndarray:
    return np.hstack([-scores, scores]) if scores.shape[1] == 1 else scores
