"""What a loss makes of f: a prediction of the numbers y, or a choice among classes.

Coverage does not rest on these probes, since it holds for any score. They only make it a useful one.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...core import to_device
from ...objectives.term import DataTerm, row_values
from .scores import COUNTS, LINKS, SIZES, Margins, Residuals

_NEAR, _FAR = 0.3, 1e3  # In units of the spread of y.


class Probe(NamedTuple):
    """All arrays have only the rows that have a share."""

    loss: DataTerm
    rows: np.ndarray
    y: np.ndarray | None  # (rows, numbers); or None, unless y is one array.
    z: np.ndarray  # (rows, outputs): a fit's predictions.

    def __call__(self, f: np.ndarray) -> np.ndarray:
        whole = np.zeros((self.loss.shape[0], self.z.shape[1]))
        whole[self.rows] = f
        values = np.asarray(row_values(self.loss, to_device(whole.reshape(self.loss.shape))), float)
        return np.where(np.isnan(values), np.inf, values)[self.rows]

    def with_outputs(self, outputs: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The losses at the fit, but with the outputs that predict each number set to its value."""
        f = self.z.copy()
        f[:, outputs] = values[..., None]
        return self(f)


def as_numbers(probe: Probe) -> Residuals | None:
    """If the loss is least where some outputs equal y, or a link of it. The result has no scores yet."""
    if (y := probe.y) is None:
        return None
    for place, link in enumerate(LINKS):
        with np.errstate(divide="ignore", invalid="ignore"):
            best = link.of(y)
        for outputs in _choices(y.shape[1], probe.z.shape[1]):
            if _is_least(probe, best, outputs):
                chosen = SIZES if place == COUNTS and _is_relative(probe, best, outputs) else place
                return Residuals(chosen, tuple(map(tuple, outputs.tolist())), np.empty(0))
    return None


@np.errstate(divide="ignore", invalid="ignore")
def _is_relative(probe: Probe, log_y: np.ndarray, outputs: np.ndarray) -> bool:
    """Whether missing y by a factor costs alike for small and large y. Poisson's cost grows as y does."""
    if not np.isfinite(log_y).all():
        return False
    at = lambda move: probe.with_outputs(outputs, log_y + move)
    cost, size = np.log(at(1) + at(-1) - 2 * at(0)), log_y.mean(1) - log_y.mean()
    return bool(cost @ size < size @ size / 2)


def _is_least(probe: Probe, best: np.ndarray, outputs: np.ndarray) -> bool:
    """Whether the loss is least where these outputs are `best`, in the rows where that is not infinite."""
    if np.isnan(best).any() or not (rows := np.isfinite(best).all(1)).any():
        return False
    spread = np.mean(np.abs(best[rows] - np.median(best[rows], 0)), 0)
    spread = np.where(spread > 0, spread, np.maximum(np.abs(best[rows][0]), 1))
    at = lambda move: probe.with_outputs(outputs, np.where(rows[:, None], best + move * spread, 0))[rows]
    least, near, far = at(0), *(np.minimum(at(-move), at(move)) for move in (_NEAR, _FAR))
    # Softmax is the same wherever its outputs are equal, but far out its rounding can look like a rise.
    size = np.abs(least) + np.median(np.abs(probe(probe.z)[rows]))
    return bool(np.all(far > least + 1e-2 * size) and np.all(near >= least - 1e-5 * np.abs(least)))


def _choices(numbers: int, outputs: int) -> Iterator[np.ndarray]:
    """The outputs that may predict each number: as many for each, such as quantiles; or just one."""
    every = np.arange(outputs)
    if outputs % numbers == 0:
        yield every.reshape(numbers, -1)
        if 1 < numbers < outputs:
            yield every.reshape(-1, numbers).T
    if numbers == 1 < outputs:
        yield from every.reshape(-1, 1, 1)


def as_classes(probe: Probe, numbers: Residuals | None) -> tuple[Margins, np.ndarray] | None:
    """If each row's loss favours one output, or one sign of f. The second result is each row's class."""
    c, y = probe.z.shape[1], probe.y
    threshold = float(y.min() + y.max()) / 2 if y is not None and numbers and not numbers.link else 0.0
    if c > 1 and numbers and len(numbers.outputs) < c:
        return None
    choices = np.eye(c) if c > 1 else np.array([[-1.0], [1.0]])
    threshold *= c == 1
    costs = np.stack([probe(threshold + choice[None]) for choice in choices], 1)
    classes, (least, second) = costs.argmin(1), np.sort(costs, 1)[:, :2].T
    if np.any(least >= second) or np.ptp(classes) == 0:
        return None
    labels = None if y is None else np.unique(y, axis=0, return_inverse=True)[1].ravel()
    pairs = np.unique(np.stack([classes, classes if labels is None else labels], 1), axis=0)
    labelled = labels is not None and len(pairs) == len(np.unique(classes)) == labels.max() + 1
    # Otherwise it must not matter how far f goes in the right direction.
    if not labelled and np.any(probe(threshold + 30 * choices[classes]) > least):
        return None
    flipped = c == 1 and labelled and pairs[0, 1] == 1  # The columns follow the sorted labels.
    signs = () if c > 1 else (1, -1) if flipped else (-1, 1)
    return Margins(signs, threshold, np.empty(0)), 1 - classes if flipped else classes
