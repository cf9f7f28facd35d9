"""Which functions belong to a space, and their norms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrkhs as rk
from jaxrkhs.measures import Counting, Normal, Uniform
from tests.helpers import sample


@pytest.mark.parametrize(
    "nodes", [512, *(pytest.param(n, marks=pytest.mark.full) for n in (777, 1024, 2048))]
)
def test_the_brownian_norm_is_the_energy_of_the_slope(nodes, dtype):
    measure = Uniform(0, 1, nodes)
    m, x = rk.mercer(rk.Brownian(), measure), measure.points[:, 0]
    verdict = lambda g: m.membership(g).verdict
    assert_allclose(m.norm(lambda x: x**2) ** 2, 4 / 3, rtol=0.01)
    assert_allclose(m.inner(x**2, x**3), 3 / 2, rtol=0.01)
    assert_allclose(m.norm(np.sin(60 * x)) ** 2, 1800 + 15 * np.sin(120), rtol=0.01)
    terms = 8 * ((-1) ** np.arange(9) - 1 / (w := (np.arange(9) + 0.5) * np.pi)) ** 2 / w**2
    assert_allclose(m.membership(x**2).partial_sums[:9], np.cumsum(terms), rtol=1e-3)
    assert verdict(np.sin(60 * x)) == "converging"
    assert verdict(x > 0.5) == verdict(x + 1) == "diverging" and m.norm(x > 0.5) == np.inf
    assert verdict(np.sqrt(x)) != "converging"
    for member in (x**0.55, np.sin(150 * x), np.sin(400 * x), x * np.exp(-(((x - 0.5) / 0.005) ** 2))):
        assert verdict(member) != "diverging"
    with pytest.warns(rk.PrecisionWarning, match="may be infinite"):
        m.norm(np.sqrt(x))
    with pytest.raises(ValueError, match="h has infinite norm"):
        m.inner(x, x > 0.5)


@pytest.mark.parametrize(
    "k", [rk.Brownian(), pytest.param(rk.Brownian().on(1), marks=pytest.mark.slow)], ids=["both", "one"]
)
def test_a_step_along_one_axis_of_a_grid_is_no_member(k):
    measure = Uniform([0, 0], 1, 24)
    m, (a, b) = rk.mercer(k, measure), measure.points.T
    step = (b > 0.5) * (a if isinstance(k, rk.Brownian) else 1)
    assert m.membership(step).verdict != "converging"


@pytest.mark.slow
def test_a_norm_that_rests_on_flattened_modes_warns():
    k = rk.Matern(0.5, 0.5)
    with pytest.warns(rk.PrecisionWarning, match="raise nodes"):
        rk.mercer(k, Uniform([0, 0, 0], 1, 9)).norm(rk.Function(k, [[0.4] * 3], [1.0]))


@pytest.mark.quick
def test_the_quadratic_kernel_holds_the_quadratics_and_nothing_else(dtype):
    k, measure, root = rk.Polynomial(2), Normal([0, 0], 1, nodes=6), np.sqrt(2)
    a, b = measure.points.T
    features = np.stack([a**2, b**2, root * a * b, root * a, root * b, a**0], 1)
    assert_allclose(k.features(measure.points), features, rtol=10 * np.finfo(dtype).eps)
    m = rk.mercer(k, measure)
    assert m.rank == 6
    for w in np.random.default_rng(0).normal(size=(20, 6)):
        assert_allclose(m.norm(features @ w), np.linalg.norm(w), rtol=100 * np.finfo(dtype).eps)
    assert m.norm(a**3) == m.norm(a + 1e-3 * b**3) == np.inf
    assert m.membership(a**3).verdict == "diverging"


@pytest.mark.parametrize("k", [rk.Linear(), rk.Polynomial(3, 0.5), rk.Polynomial(3, 0.0)], ids=repr)
def test_explicit_features_give_the_kernel(k):
    X = np.random.default_rng(0).uniform(size=(5, 3))
    features = np.asarray(k.features(X))
    assert_allclose(features @ features.T, k.profile(X @ X.T), rtol=1e-5)
    assert features.all()


@pytest.mark.quick
def test_the_linear_norm_is_that_of_the_weights(dtype):
    X, w = sample(n=12)[0].astype(float), np.array([3.0, -4.0])
    m = rk.mercer(rk.Linear(), Counting(X))
    assert m.rank == 2
    assert_allclose([m.norm(lambda x: w @ x), m.norm(np.float32(X @ w))], 5, rtol=1e-6)
    assert m.norm(X @ w + 1e-3) == np.inf  # And not the norm of the projection.
    assert m.norm(np.zeros(12)) == 0
    with pytest.raises(ValueError, match="12 points"):
        m.norm(w)
    with pytest.raises(ValueError, match="nan in row"):
        m.norm(lambda x: jnp.sqrt(x[0]))


def test_a_norm_beyond_the_precision_warns_or_is_nan():
    X, v, _ = sample(n=12)
    m = rk.mercer(rk.RBF(50.0), Counting(X))
    with pytest.warns(rk.PrecisionWarning, match="beyond this precision"):
        assert m.norm(v) == np.inf
    assert m.membership(v).verdict == "unresolved"
    assert np.isnan(jax.jit(m.norm)(v))


def test_a_mode_lost_in_rounding_cannot_shrink_a_norm_silently():
    X = sample(n=12)[0] * np.float32([1, 1e-6])
    with pytest.warns(rk.PrecisionWarning, match="at least about 1,"):
        rk.mercer(rk.Linear(), Counting(X)).norm(X.sum(1))


def test_rbf_approximations_of_a_step_converge_while_their_norms_diverge(float64):
    m = rk.mercer(rk.RBF(0.02), Uniform(0, 1, 512))
    x, step = (np.arange(2000) + 0.5) / 2000, lambda x: x > 0.5
    functions = [m.truncate(rank).project(step) for rank in (7, 28, 112)]
    errors = np.array([np.mean((np.asarray(f(x)) - step(x)) ** 2) for f in functions])
    norms = np.array([f.norm() for f in functions])
    assert np.all(errors[1:] < errors[:-1] / 3) and errors[-1] < 2e-3
    assert np.all(np.diff(norms) > 0) and norms[-1] > 50 * norms[0]
    assert m.membership(step).verdict != "converging"  # Its terms still fall over the first octaves.
