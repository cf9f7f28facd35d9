"""What is to be fitted, and on which rows."""

from typing import Any, NamedTuple

import numpy as np

SAMPLE = 2048  # The most rows that the kernel and λ are learnt on.
_BUNCH = 4  # Rows of one level that a sample takes together.


class Task(NamedTuple):
    y: np.ndarray
    loss: Any
    outputs: int | None
    proxy: np.ndarray  # (rows, columns), of about unit size. It stands in for y in least squares.
    classes: np.ndarray | None = None


class Rows(NamedTuple):
    """Some of a task's rows."""

    chosen: np.ndarray
    X: np.ndarray
    weights: np.ndarray
    turns: np.ndarray  # From 0, in a random order. The rows of a group that is held out whole share one.

    def among(self, rows: np.ndarray) -> "Rows":
        if len(rows) == self.size:
            return self
        chosen, X, weights, turns = (own[rows] for own in self)
        return Rows(chosen, X, weights / weights.mean(), np.unique(turns, return_inverse=True)[1])

    @property
    def size(self) -> int:
        return len(self.chosen)

    def folds(self, count: int) -> np.ndarray:
        return self.turns % count


def sample_rows(task: Task, levels: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
    """Random rows. A quarter of them are shared evenly among any classes, so that rare ones are seen.

    They come in bunches that share one of `levels`, since only those show what a level's rows have in common.
    """
    order = rng.permutation(len(task.y))
    if levels is not None:
        order = order[np.argsort(levels[order], kind="stable")]
        order = order[np.argsort(rng.permutation(len(order))[np.arange(len(order)) // _BUNCH], kind="stable")]
    if task.classes is not None:
        labels, early = task.classes[order], np.zeros(len(order), bool)
        for label in (present := np.unique(labels)):
            early[np.flatnonzero(labels == label)[: max(SAMPLE // (4 * len(present)), 2)]] = True
        order = order[np.argsort(~early, kind="stable")]
    return np.sort(order[:SAMPLE])
