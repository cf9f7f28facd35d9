"""The result of `rk.conformal`."""

import math

import equinox as eqx
import numpy as np
from jax import Array

from ...core import Batch, Module, Tensor, is_wide, require_concrete, to_device, working_dtype
from ...core.checks import as_numeric
from ...core.devices import on_one_device
from ...problem import Solution
from ..ensemble import Ensemble
from .scores import Map, Margins, Residuals, rank_of


class Conformal(Module):
    """Intervals or sets that hold the y of a new row, with a probability of about `level`."""

    solution: Solution  # The fit to all the rows.
    level: float
    _ensemble: Ensemble = eqx.field(repr=False)
    _fold: Array = eqx.field(repr=False)  # Of each row that has a score.
    _residuals: Residuals | None = eqx.field(repr=False)
    _margins: Margins | None = eqx.field(repr=False)

    def interval(self, X: Batch, level: float | None = None) -> tuple[Tensor, Tensor]:
        """(low, high) for y at each point, each in the shape of y. By default `level` is that of the fit."""
        return self._interval(X, level, np.ones_like)

    @on_one_device
    def _interval(self, X: Batch, level: float | None, unit: Map) -> tuple[Tensor, Tensor]:
        """For scores that were divided by `unit` of the mean prediction."""
        if self._residuals is None:
            raise TypeError("This loss chooses among classes, which have no interval. Use .sets(X).")
        f, fold, chosen = self._inputs(X, level)
        low, high = self._residuals.interval(f, fold, rank_of(chosen, len(fold)), unit(f.mean((1, 2))))
        wide = is_wide(self.solution.intercept)
        eps = np.finfo(np.float64 if wide else working_dtype()).eps
        # Outwards, so that rounding does not lose a y that lies on an end.
        ends = low - 2 * eps * np.abs(low), high + 2 * eps * np.abs(high)
        low, high = (end[:, 0] if end.shape[1] == 1 else end for end in ends)
        return (low, high) if wide else (to_device(low), to_device(high))

    @on_one_device
    def sets(self, X: Batch, level: float | None = None) -> Array:
        """Booleans of shape (points, classes): a column for each output, or for two labels in sorted order.

        Each class is covered at the level, however rare it is. No set is empty.
        """
        if self._margins is None:
            raise TypeError("This loss predicts numbers, and not classes. Use .interval(X).")
        f, fold, chosen = self._inputs(X, level)
        return to_device(self._margins.sets(f, fold, lambda _: chosen), bool)

    def _held_out(self, X: Batch, rows: np.ndarray) -> np.ndarray:
        """The outputs at point i, by the fit without rows[i]. Only rows that have a score are counted."""
        f = self._ensemble(self.solution, X)
        return f[np.arange(len(f)), np.asarray(self._fold)[rows]]

    def _inputs(self, X: Batch, level: float | None) -> tuple[np.ndarray, np.ndarray, float]:
        require_concrete("A conformal prediction", self, X)
        require_rows(level := self.level if level is None else as_level(level), len(self._fold))
        return self._ensemble(self.solution, X), np.asarray(self._fold), level


def as_level(level: float) -> float:
    value = as_numeric(level, "level")
    if value.ndim or not 0 < value < 1:
        raise ValueError(f"level is {level!r}. It must lie strictly between 0 and 1; write 90% as 0.9.")
    return float(str(value)) if value.dtype.kind == "f" else float(value)  # A float32 0.9 means 0.9.


def require_rows(level: float, n: int) -> None:
    if rank_of(level, n) > n:
        needed, most = math.ceil(level / (1 - level) * (1 - 1e-9)), math.floor(1e4 * n / (n + 1)) / 1e4
        raise ValueError(
            f"level is {level}, which needs at least {needed} rows that have any weight and are held out, "
            f"and X has {n}. Use more rows, or a level of at most {most}."
        )
