"""Rows with equal data, as labels and counts give. They have one loss, which need be probed only once."""

from functools import partial

import jax
import numpy as np

from ...core import PyTree, fetch, if_concrete, to_device
from ...core.padding import take
from ..term import ScalarTerm

LONG = 2048  # On fewer rows the probes take little time.
_FEW = 64, 256  # Numbers of distinct rows. Each compiles anew.


def distinct(rows: np.ndarray, data: PyTree) -> tuple[np.ndarray, np.ndarray]:
    """The first of each set of equal rows; and for each row, the number of its set."""
    fields = [np.ascontiguousarray(leaf[rows]).reshape(len(rows), -1) for leaf in jax.tree.leaves(data)]
    table = np.hstack([field.view(np.uint8) for field in fields])
    keys = table.view(f"u{size}" if (size := table.shape[1]) in (1, 2, 4, 8) else f"V{size}").ravel()
    _, first, sets = np.unique(keys, return_index=True, return_inverse=True)
    return rows[first], sets


@if_concrete
def merged(loss: ScalarTerm) -> ScalarTerm | None:
    """The same mean loss on one row of each set. None unless that takes many rows down to a few."""
    data, live = fetch((loss.y, loss.context))[1], np.flatnonzero(share := fetch(loss.share)[1])
    if len(live) <= LONG or not jax.tree.leaves(data) or len(distinct(live[:LONG], data)[0]) > _FEW[-1]:
        return None
    rows, sets = distinct(live, data)
    if not (sizes := [size for size in _FEW if size >= len(rows)]):
        return None
    total = np.bincount(sets, share[live], sizes[0])
    return loss.replace_rows(to_device(total), partial(take, index=np.resize(rows, sizes[0])))
