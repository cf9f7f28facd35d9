"""What shuffling a column does to the predictions of held-out rows, and to their errors (Breiman, 2001)."""

from typing import NamedTuple

import numpy as np

from ...inference.conformal.conformal import Conformal

_SHUFFLED, _LEAST_ROWS = 2**17, 256  # The cells to shuffle in all; a wide table uses fewer of its rows.
_CLEAR = 4.0  # In standard errors. The kernel was learnt on the same rows, so noise can reach 3.
_NEGLIGIBLE = 0.01  # Of the total gain.


class Importance(NamedTuple):
    gain: float  # In the mean squared error. At least 0.
    error: float  # The gain's standard error.
    effect: float  # The mean squared change in f, which is far less noisy.


def importances(
    folds: Conformal,
    X: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    features: dict[int, np.ndarray],
    rng: np.random.Generator,
) -> dict[int, Importance]:
    """`features` has a mask of X's columns for each of the table's."""
    rows = rng.permutation(len(X))[: max(_SHUFFLED // max(len(features), 1), _LEAST_ROWS)]
    X, y, share, found = X[rows], y[rows], weights[rows] / weights[rows].sum(), dict[int, Importance]()
    f = folds._held_out(X, rows)
    for turn, (column, own) in enumerate(features.items()):
        # The rows are in a random order, so each takes the value of a random other one.
        moved = folds._held_out(np.where(own, np.roll(X, 1 + turn % (len(X) - 1), 0), X), rows)
        change = np.sum((y - moved) ** 2 - (y - f) ** 2, 1)
        gain, effect = float(share @ change), float(share @ np.sum((moved - f) ** 2, 1))
        found[column] = Importance(max(gain, 0), float(np.linalg.norm(share * (change - gain))), effect)
    return found


def needless(found: dict[int, Importance]) -> list[int]:
    """The weakest columns that could be noise, for as long as together they hardly matter."""
    unclear = sorted((j for j, own in found.items() if own.gain < _CLEAR * own.error), key=found.__getitem__)
    lost = np.cumsum([found[j].gain for j in unclear])
    return unclear[: np.count_nonzero(lost < _NEGLIGIBLE * sum(own.gain for own in found.values()))]
