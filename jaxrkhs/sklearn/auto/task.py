"""What is to be fitted, and on which rows."""

from typing import Any, NamedTuple

import numpy as np

SAMPLE = 2048  # The most rows that the kernel and λ are learnt on.
_LEAST_ROWS = 256  # Fewer are padded, so that small tables share their compiled code.


class Task(NamedTuple):
    y: np.ndarray
    loss: Any
    outputs: int | None
    proxy: np.ndarray  # (rows, columns), of about unit size. It stands in for y in least squares.
    classes: np.ndarray | None = None


class Rows(NamedTuple):
    """Some of the rows, and then repeats of weight 0."""

    X: np.ndarray
    weights: np.ndarray
    chosen: np.ndarray
    size: int  # Without the repeats.

    @classmethod
    def of(cls, X: np.ndarray, weights: np.ndarray, chosen: np.ndarray) -> "Rows":
        index = np.resize(chosen, max(len(chosen), _LEAST_ROWS))
        own = np.pad(weights[chosen] / weights[chosen].mean(), (0, len(index) - len(chosen)))
        return cls(X if len(X) == len(chosen) == len(index) else X[index], own, index, len(chosen))


def sample_rows(task: Task, rng: np.random.Generator) -> np.ndarray:
    """Random rows. A quarter of them are shared evenly among any classes, so that rare ones are seen."""
    order = rng.permutation(len(task.y))
    if task.classes is not None:
        labels, early = task.classes[order], np.zeros(len(order), bool)
        for label in (present := np.unique(labels)):
            early[np.flatnonzero(labels == label)[: max(SAMPLE // (4 * len(present)), 2)]] = True
        order = order[np.argsort(~early, kind="stable")]
    return np.sort(order[:SAMPLE])
