"""The walk along a long loss, which goes by blocks and skips equal rows."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxrkhs.objectives.probe.convexity import is_convex
from jaxrkhs.objectives.recording import record_loss

N = 17_000


@pytest.mark.parametrize("distinct", [2, N])
def test_one_faulty_row_among_many_is_found(distinct):
    # A y of 5 bends the loss down, and a y of 7 puts a hole in it.
    hole = lambda y, f: jnp.where((y == 7) & (f > 1) & (f < 3), jnp.inf, 0)
    loss = lambda y, f: jnp.where(y == 5, jnp.log1p(f**2), jnp.abs(y - f)) + hole(y, f)

    def convex(odd, weight=1):
        y, weights = (np.arange(N) % distinct / distinct).astype(np.float32), np.ones(N)
        y[N - 3], weights[N - 3] = odd, weight
        return is_convex(record_loss(loss, y, weights, N, None), np.zeros(N, np.float32))

    assert convex(1) and not convex(5) and convex(5, weight=0)
    with pytest.raises(ValueError, match=f"row {N - 3} "):
        convex(7)
