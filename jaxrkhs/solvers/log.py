"""The record of a fit's steps, which becomes its `History`. It has a fixed size, so it can be traced."""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from ..core import Scalar, fetch, working_dtype
from ..problem import Iterate
from .stopping import PROGRESS

_ROWS = 128
_RECENT = 10  # A converged fit ends if this many records have brought no progress.


class Log(NamedTuple):
    """Rows of (step, objective, gap). When the table is full, every other row makes room."""

    table: Any
    recent: Any  # The last gaps.
    records: Any
    spacing: Any

    @classmethod
    def blank(cls) -> "Log":
        table = np.full((_ROWS, 3), [-1, np.nan, np.nan], working_dtype())
        return cls(table, np.full(_RECENT + 1, np.inf, table.dtype), np.int32(0), np.int32(1))

    @classmethod
    def merge(cls, logs: list["Log"], steps: Array, objective: Array) -> "Log":
        """The logs of a sum's parts, as if they had run side by side and ended at this objective."""
        xp, (tables, objective) = fetch(([log.table for log in logs], objective))
        at = xp.stack(tables)[xp.argmax(steps), :, 0]
        rows = [t[xp.sum((t[None, :, 0] >= 0) & (t[None, :, 0] <= at[:, None]), 1) - 1] for t in tables]
        total = sum(rows[1:], rows[0])
        table = xp.stack([at, total[:, 1] - total[xp.argmax(at), 1] + objective, total[:, 2]], 1)
        return cls.blank()._replace(table=xp.where(at[:, None] >= 0, table, cls.blank().table))

    @property
    def is_slow(self) -> Array:
        return self.recent[-1] > PROGRESS * self.recent[0]

    def add(self, steps: Scalar, best: Iterate) -> "Log":
        numbers = steps, best.objective, best.gap, best.margin, best.rounding
        xp, ((table, recent, count, spacing), (steps, objective, gap, margin, rounding)) = fetch(
            (self, numbers)
        )
        row, full = (
            xp.asarray([steps, objective, gap + margin + rounding], table.dtype),
            count > (_ROWS - 1) * spacing,
        )
        table = xp.where(full, xp.concatenate([table[::2], Log.blank().table[::2]]), table)
        spacing = xp.where(full, 2 * spacing, spacing)
        table = xp.where(np.arange(_ROWS)[:, None] == -(-count // spacing), row[None], table)
        return Log(table, xp.append(recent[1:], gap.astype(table.dtype)), count + 1, spacing)
