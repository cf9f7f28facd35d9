"""The choice of centres for a Nyström fit."""

from typing import Any

import numpy as np

from ..core import Batch, Key, if_concrete, require_concrete, working_dtype
from ..core.batches import batch_length, take_batch
from ..core.checks import as_count, as_numeric, make_rng
from ..core.devices import on_one_device
from ..core.errors import TooLargeError
from ..core.memory import available_bytes, show_bytes
from ..core.times import keeping_times
from ..kernels import KernelLike, listed_points, prepare
from ..linalg.lowrank import factorise, race_times
from ..operators.nystrom import resolution
from ..operators.span import exact_span


@on_one_device
@keeping_times
def choose_centers(kernel: KernelLike, X: Batch, m: int, *, key: Key = None) -> Any:
    """Up to m rows of X that span its features well, by randomly pivoted Cholesky. Pass them as `centers`.

    Each is drawn in proportion to what the earlier ones leave unexplained, so small clusters get a centre
    and repeated rows get only one. There are fewer than m if those explain X to within rounding. Of a large
    X, a uniform sample of max(10 m, 20,000) rows is searched.
    """
    X, m, rng = listed_points([kernel], X), as_count(m, "m"), make_rng(key)
    pool = take_batch(X, uniform_rows(batch_length(X, "X"), max(10 * m, 20_000), None, rng))
    kernel, points = prepare(kernel, pool)
    require_concrete("choose_centers", kernel, points)
    n = batch_length(pool, "X")
    if (need := 2 * n * min(m, n) * working_dtype().itemsize) > (free := available_bytes()):
        raise TooLargeError(
            f"Choosing {m} centres needs {show_bytes(need)}, and {show_bytes(free)} of memory is free. "
            "Ask for fewer, or pass centers=m to fit for a uniform choice."
        )
    span, noise = exact_span(kernel, points, False), race_times(rng, n)
    pivots = np.asarray(factorise(span, noise, rank=min(m, n), down_to=4 * resolution(m, span.dtype)).pivots)
    return take_batch(pool, pivots[pivots >= 0] if pivots[0] >= 0 else np.zeros(1, int))


def uniform_rows(n: int, m: int, weights: Batch, rng: np.random.Generator) -> np.ndarray:
    """m distinct row numbers, or all there are. A row of weight 0 is not among the data."""
    w = None if weights is None else if_concrete(np.ravel)(as_numeric(weights, "weights"))
    live = np.flatnonzero(w > 0) if w is not None and len(w) == n and np.any(w > 0) else None
    count = n if live is None else len(live)
    chosen = np.sort(rng.choice(count, min(m, count), replace=False))
    return chosen if live is None else live[chosen]
