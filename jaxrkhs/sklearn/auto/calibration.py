"""Probabilities from scores: temperature scaling with a bias, and a shrunken matrix (Kull et al., 2019)."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

_PRECISION = 10.0  # Of the normal prior on what one class's standardised score says of another class.


class Calibration(NamedTuple):
    matrix: np.ndarray
    bias: np.ndarray

    @classmethod
    def of(cls, scores: np.ndarray, classes: np.ndarray, weights: np.ndarray) -> "Calibration":
        """The most probable one, given each row's scores by a fit that left it out."""
        scores = _each_class(scores)
        (n, c), centre = scores.shape, scores.mean(0)
        z = (scores - centre) / (size := float(np.std(scores - centre)) or 1.0)
        # As in Platt's method, each class is credited with one mistake, so separable ones stay finite.
        doubt, truth = 1 / (np.bincount(classes, minlength=c)[classes, None] + 2.0), np.eye(c)[classes]
        truth += doubt * ((1 - truth) / (c - 1) - truth)
        free = float(c > 2)  # Two classes have just one score.

        def parts(theta: np.ndarray) -> tuple[np.ndarray, ...]:
            mixing = free * theta[c + 1 :].reshape(c, c)
            return theta[0] * np.eye(c) + mixing, theta[1 : c + 1], mixing

        def cost(theta: np.ndarray) -> tuple[float, np.ndarray]:
            matrix, bias, mixing = parts(theta)
            logs = log_softmax(z @ matrix + bias, 1)
            slopes = weights[:, None] * (np.exp(logs) - truth)
            pull = z.T @ slopes
            gradient = [np.trace(pull)], slopes.sum(0), np.ravel(free * pull + _PRECISION * mixing)
            value = _PRECISION / 2 * np.sum(mixing**2) - weights @ np.sum(truth * logs, 1)
            return value / n, np.concatenate(gradient) / n

        # Scores that tell nothing lean the wrong way when held out, and must not be turned round.
        bounds = [(0, None), *[(None, None)] * (c + c * c)]
        matrix, bias, _ = parts(minimize(cost, np.zeros(len(bounds)), jac=True, bounds=bounds, tol=1e-10).x)
        return cls(matrix / size, bias - centre @ matrix / size)

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        """The logarithms of the probabilities."""
        return log_softmax(_each_class(scores) @ self.matrix + self.bias[None], 1)


def _each_class(scores: np.ndarray) -> np.ndarray:
    return np.hstack([-scores, scores]) if scores.shape[1] == 1 else scores
