"""The band that error bars put round a function of one variable."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from ..inference.bars import ErrorBars
from ..inference.conformal.conformal import Conformal, as_level
from ..inference.conformal.scores import LINKS
from ..inference.laplace.posterior import Posterior
from .domain import Domain

Shown = Callable[[np.ndarray], np.ndarray]  # From predictions to what is drawn, of shape (n, lines).
_CREDIBLE = 0.95
_DRAWS, _PLACES = 2001, 256


class Band(NamedTuple):
    grid: np.ndarray
    low: np.ndarray  # With a column for each line.
    high: np.ndarray
    label: str


def scale_of(bars: ErrorBars | None) -> Callable[[Any], Any] | None:
    """From f to the scale of the band, where the two differ."""
    own = bars._residuals if isinstance(bars, Conformal) else None
    return LINKS[own.link].inverse if own and own.link else None


def band_of(
    bars: ErrorBars, domain: Domain, grid: np.ndarray, level: float | None, shown: Shown | None
) -> Band:
    if isinstance(bars, Conformal):
        return _predictive(
            bars, domain.inputs(grid[:, None]), grid, bars.level if level is None else level, shown
        )
    return _credible(bars, domain, grid, _CREDIBLE if level is None else as_level(level), shown)


def _predictive(bars: Conformal, X: Any, grid: np.ndarray, level: float, shown: Shown | None) -> Band:
    if bars._residuals is None:
        raise TypeError("model has sets of classes, which make no band. Draw model.solution.")
    (link, outputs, _), fitted = bars._residuals, bars.solution(X)

    def place(end: Any) -> np.ndarray:
        """Outputs that do not predict y have no band."""
        f = np.array(fitted, float)
        with np.errstate(divide="ignore"):
            f.reshape(len(f), -1)[:, np.array(outputs)] = LINKS[link].of(np.reshape(end, (len(f), -1, 1)))
        return shown(f) if shown else f.reshape(len(f), -1)

    ends = [place(np.asarray(end, float)) for end in bars.interval(X, level)]
    return Band(grid, np.minimum(*ends), np.maximum(*ends), f"{100 * as_level(level):g}% of new y")


def _credible(bars: Posterior, domain: Domain, grid: np.ndarray, level: float, shown: Shown | None) -> Band:
    tails, label = np.array([1 - level, 1 + level]) / 2, f"{100 * level:g}% credible for f"
    if shown and bars.solution.intercept.size > 1:  # It may mix the outputs.
        grid = np.linspace(grid[0], grid[-1], _PLACES)
        draws = np.asarray(bars.sample(domain.inputs(grid[:, None]), _DRAWS))
    else:
        X, places = (
            domain.inputs(grid[:, None]),
            np.linspace(0, 1, _DRAWS).clip(1e-9, 1 - 1e-9) if shown else tails,
        )
        draws = np.asarray(bars.solution(X), float) + np.multiply.outer(
            ndtri(places), np.asarray(bars.std(X))
        )
    low, high = np.quantile(list(map(shown, draws)), tails, 0) if shown else draws.reshape(2, len(grid), -1)
    return Band(grid, low, high, label)
