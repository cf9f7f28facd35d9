"""Points that come in float64 on one side and float32 on the other."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrkhs as rk
from tests.helpers import rbf


@pytest.mark.quick
@pytest.mark.parametrize("types", ["df", "fd"])
def test_both_sides_share_one_origin(types):
    years = np.random.default_rng(0).uniform(2010, 2016, (9, 2))
    X, Z = years.astype(types[0]), years[:4].astype(types[1])
    K = rbf(X.astype(float) - 2010, Z.astype(float) - 2010)
    assert_allclose(rk.gram(rk.RBF(), X, Z), K, atol=1e-6)
    assert_allclose(rk.RBF()(X[5], Z[1]), K[5, 1], atol=1e-6)
    assert_allclose(rk.Function(rk.RBF(), Z, np.ones(4))(X), K.sum(1), atol=1e-5)
