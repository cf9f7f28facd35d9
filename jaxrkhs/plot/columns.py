"""Which columns of a table a model uses."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ..core.checks import as_count
from .canvas import get_axes, literal, name_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LONGEST_NAME = 40


def relevance(model: Any, *, count: int = 20, ax: Axes | None = None, **style: Any) -> Axes:
    """A bar for each of the `count` most relevant columns, the first on top. `style` is as in `Axes.barh`."""
    if not hasattr(model, "relevance_"):
        raise TypeError(
            f"model is a {type(model).__name__} without relevance_. Pass an AutoKernelRegressor or an "
            "AutoKernelClassifier, after its fit."
        )
    shares = np.asarray(model.relevance_)
    names = getattr(model, "feature_names_in_", [f"column {j}" for j in range(len(shares))])
    shown = np.argsort(-shares, kind="stable")[: as_count(count, "count")]
    short = lambda name: name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"
    ax, places = get_axes(ax), -np.arange(len(shown))
    ax.barh(places, shares[shown], **style)
    ax.set_yticks(places, [literal(short(names[j])) for j in shown])
    rest = f" ({len(shown)} of {len(shares)} columns)" if len(shown) < len(shares) else ""
    name_axes(ax, x=f"relevance{rest}")
    return ax
