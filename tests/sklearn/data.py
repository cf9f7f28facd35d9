"""One small problem for all the tests, so that they share compiled code."""

import jax
import numpy as np
import pandas as pd

N = 60
_rng = np.random.default_rng(0)
X, X_new = _rng.normal(size=(N, 2)), _rng.normal(size=(20, 2))
y = np.sin(2 * X[:, 0]) + X[:, 1] + 0.3 * _rng.normal(size=N) + 0.5
weights = _rng.integers(0, 4, N)
two = np.where(y > 0, "yes", "no")
three = np.array(["low", "middle", "high"])[np.digitize(y, [0, 1])]
frame = pd.DataFrame(X, columns=["a", "b"])
strings = ["".join(_rng.choice(list("ACGT"), 12)) for _ in range(N)]


def assert_close(actual, expected):
    """For values of about unit size. A gap at rounding level bounds f only to its square root."""
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 if jax.config.jax_enable_x64 else 2e-3)
