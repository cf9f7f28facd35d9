"""λ for the user's loss: the least held-out loss among a few candidates round that of the evidence."""

from typing import Any

import jax
import numpy as np

from ...api.cross import cross_predict
from ...api.fit import read_call
from ...core import callers_dtype
from ...core.dtypes import in_float64_unless_traced
from ...inference.conformal.meaning import Probe
from ...kernels import Kernel, Linear
from ...objectives.probe.diagnosis import Kind
from ...objectives.probe.examine import examine_loss
from ...objectives.probe.reading import is_quadratic
from .task import Rows, Task

# Folds, and factors on the evidence's λ. Least squares has all its fits from one factorisation. It tries no
# smaller λ, since held-out errors favour those once the kernel has been learnt on the same rows.
_QUADRATIC = 10, 2.0 ** np.arange(6, -1, -1)
_CONVEX = 3, 2 * 4.0 ** np.arange(3, -3, -1)
_NOT_CONVEX = 2, 8.0 ** np.arange(2, -1, -1)  # Each of its fits is a search of its own.


def least_lam() -> float:
    """For the squared loss and a kernel of unit size. Below it, rounding swamps the gap."""
    return max(8 * float(np.finfo(callers_dtype()).eps), 1e-9)


class PenaltySearch:
    @in_float64_unless_traced
    def __init__(self, rows: Rows, task: Task, options: dict[str, Any]) -> None:
        self._rows, self._y, self._given = rows, task.y[rows.chosen], task.loss
        self._options: dict[str, Any] = options | {"outputs": task.outputs, "weights": rows.weights}
        problem = read_call(Linear(), rows.X, self._y, task.loss, [1.0], self._options)[0].pose()
        self._loss = problem.padded(None, False).loss
        diagnosis = examine_loss(self._loss, True)
        # λ has the units of the loss's curvature. The survey puts the squared loss's at 4.
        self.unit = float(np.mean(jax.device_get(diagnosis.survey).curvature)) / 4
        convex = diagnosis.kind == Kind.CONVEX
        quadratic = convex and is_quadratic(self._loss)
        self._plan: tuple[int, np.ndarray] = _QUADRATIC if quadratic else _CONVEX if convex else _NOT_CONVEX

    @in_float64_unless_traced
    def __call__(self, kernel: Kernel, lam: float) -> float:
        """`lam` is the evidence's. Like it, the result is for the squared loss, and so in `unit`s."""
        rows, (count, factors) = self._rows, self._plan
        lams, folds = np.unique(np.maximum(lam * factors, least_lam()))[::-1], rows.folds(count)
        # A fold's fit has fewer rows, and what carries over is nλ.
        trials = self.unit * lams * (folds.max() + 1) / folds.max()
        held = cross_predict(
            kernel, rows.X, self._y, loss=self._given, penalties=trials, folds=folds, **self._options
        )
        held = np.asarray(held).reshape(len(lams), rows.size, -1)
        losses = Probe(self._loss, np.arange(rows.size), None, held[0])
        return float(lams[np.argmin([losses(f) @ rows.weights for f in held])])
