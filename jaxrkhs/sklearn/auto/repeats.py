"""The rows in a standard order, with their copies merged."""

import numpy as np

_REPLICATED = 5  # Rows that come this often on average are draws from a few cases, and not copies.


def merge_copies(values: list[np.ndarray], y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
    """The rows to fit, and their weights, whose mean is 1.

    A copy of a row would give away its target when the row is held out, and so make the fit look better
    than it is. But equal x with unequal y are separate draws, as new rows will be, and those are kept apart.
    """
    live = np.flatnonzero(weights)
    codes = np.column_stack([np.unique(own[live], return_inverse=True)[1] for own in (*values, y)])
    order = np.lexsort([weights[live], *codes.T[::-1]])
    live, changes = live[order], np.diff(codes[order], axis=0, prepend=-1) != 0
    new_x, new_row = changes[:, :-1].any(1), changes.any(1)
    case = np.cumsum(new_x) - 1
    kept = new_x | (np.bincount(case, new_row) > 1)[case] | (len(live) >= _REPLICATED * new_row.sum())
    merged = np.bincount(np.cumsum(kept) - 1, weights[live])
    return live[kept], merged / merged.mean()
