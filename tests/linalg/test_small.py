"""Inverses and eigenvectors of dense matrices."""

import re

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrkhs.linalg.small import eigh_each, inverse_and_logdet
from tests.helpers import rbf


def test_the_inverse_by_halves():
    A = rbf(np.random.default_rng(0).normal(size=(803, 2)))
    inverse, logdet = jax.jit(inverse_and_logdet)(A.astype(np.float32))
    assert_allclose(inverse, np.linalg.inv(np.eye(803) + A), atol=1e-4)
    assert_allclose(logdet, np.linalg.slogdet(np.eye(803) + A)[1], rtol=1e-4)


def test_eigenvectors_in_batches_are_those_of_each_matrix(dtype):
    A = np.random.default_rng(0).normal(size=(70, 33, 33)).astype(dtype)
    values, V = map(np.asarray, jax.jit(eigh_each)(A := A + A.mT))
    assert_allclose(V * values[:, None] @ V.mT, A, atol=500 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("n", "c", "most"), [(3_000_000, 3, 8192), (50_000, 100, 64)])
def test_cusolver_gets_batches_of_a_bounded_size(n, c, most):
    traced = jax.jit(eigh_each).trace(jax.ShapeDtypeStruct((n, c, c), np.float32))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    (batch,) = re.findall(r"cusolver_syevd.* : \(tensor<(\d+)x", text)
    assert int(batch) <= most
