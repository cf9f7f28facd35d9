"""The rows in a standard order, with their copies merged."""

import numpy as np

_MEASURED = 20  # A column with more distinct numbers than this is a measurement.
_REPLICATED = 5  # Otherwise, rows that come this often on average are draws from a few cases.


def merge_copies(values: list[np.ndarray], y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
    """The rows to fit, and their weights, whose mean is 1.

    A copy of a row would give away its target when the row is held out, and so make the fit look better
    than it is. But where rows repeat by chance, new ones will too, and those are kept apart: in a table
    with few possible rows, and wherever equal x have unequal y.
    """
    live = np.flatnonzero(weights)
    values = [own[:, 0] if own.ndim > 1 else own for own in values]
    codes = np.column_stack([np.unique(own[live], return_inverse=True)[1] for own in (*values, y)])
    order = np.lexsort([weights[live], *codes.T[::-1]])
    live, changes = live[order], np.diff(codes[order], axis=0, prepend=-1) != 0
    new_x, new_row = changes[:, :-1].any(1), changes.any(1)
    case, counts = np.cumsum(new_x) - 1, codes[:, :-1].max(0) + 1
    measured = any(own.dtype.kind == "f" and n > _MEASURED for own, n in zip(values, counts, strict=True))
    # By the birthday bound, m rows seldom meet among m² possible ones.
    sparse = np.log(counts).sum() > 2 * np.log(new_x.sum()) and len(live) < _REPLICATED * new_row.sum()
    kept = new_x | (np.bincount(case, new_row) > 1)[case] | (not (measured or sparse))
    merged = np.bincount(np.cumsum(kept) - 1, weights[live])
    return live[kept], merged / merged.mean()
