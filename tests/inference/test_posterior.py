"""`posterior` beside scikit-learn's Gaussian process, and beside the inverse of the Hessian in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from scipy.linalg import block_diag
from scipy.special import expit, softmax
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import jaxrkhs as rk
from tests.api.observed import SCALE, line, rbf_block
from tests.helpers import CASES, N, features, rbf, sample, squared

LAM = 1e-2
NEW = np.random.default_rng(1).normal(size=(7, 2)).astype(np.float32) * 1.5


def laplace(K, H, B=None, new=None):
    """The covariance of the last values under the prior K. The first have the log-likelihood's curvature H.

    B and `new` hold the functions with a flat prior, at the first values and at the last.
    """
    Phi, n = features(K), len(H)
    design = Phi if B is None else np.hstack([Phi, np.vstack([B, new])])
    precision = design[:n].T @ H @ design[:n] + np.diag(np.arange(design.shape[1]) < Phi.shape[1])
    return design[n:] @ np.linalg.solve(precision, design[n:].T)


def joint(X, lengthscale=1.0):
    return rbf(np.vstack([X, NEW]), None, lengthscale)


def assert_matches(post, expected, rtol=1e-4, X=NEW):
    found, std = np.reshape(post.cov(X), expected.shape), np.sqrt(np.diag(expected))
    np.testing.assert_allclose(np.ravel(post.std(X)), std, rtol)
    np.testing.assert_allclose(found / np.outer(std, std), expected / np.outer(std, std), atol=3 * rtol)


@pytest.fixture(params=["direct", pytest.param("iterative", marks=pytest.mark.slow)])
def rtol(request, monkeypatch):
    """Runs a small test by the method for small problems, and by the one for large ones at a low rank."""
    if request.param == "direct":
        return 1e-4
    monkeypatch.setattr("jaxrkhs.inference.laplace.conditioning.DIRECT", 0)
    monkeypatch.setattr("jaxrkhs.inference.laplace.systems._RANK", 8)
    return 5e-3


@pytest.mark.quick
def test_the_squared_loss_gives_the_gaussian_process(dtype):
    (X, y, _), close = sample(), 1e-6 if dtype == np.float64 else 1e-4
    post = rk.posterior(rk.RBF(), X, y, loss=squared, penalty=LAM)
    noise = float(post.dispersion) / 2

    def process(noise):
        kernel = kernels.ConstantKernel(noise / (N * LAM)) * kernels.RBF(1.0)
        return GaussianProcessRegressor(kernel, alpha=noise, optimizer=None).fit(X.astype(float), y)

    mean, cov = process(noise).predict(NEW.astype(float), return_cov=True)
    np.testing.assert_allclose(post.solution(NEW), mean, atol=close)
    assert_matches(post, cov, close)
    assert post.std(NEW).dtype == dtype
    evidence = [process(noise * factor).log_marginal_likelihood_value_ for factor in (0.99, 1, 1.01)]
    assert np.argmax(evidence) == 1


CURVATURES = {
    "logistic": lambda y, f: expit(f) * expit(-f),
    "poisson": lambda y, f: np.exp(f),
    "huber": lambda y, f: np.abs(y - f) < 0.2,
}


@pytest.mark.parametrize("name", CURVATURES)
def test_a_smooth_loss_gets_laplaces_formula(name, rtol, precision):
    X, y, w = sample(CASES[name].targets)
    post = rk.posterior(rk.RBF(), X, y, loss=CASES[name].loss, penalty=LAM, weights=w, intercept=True)
    H = np.diag(w * CURVATURES[name](y, np.asarray(post.solution(X), float)))
    assert post.dispersion == 1
    assert_matches(post, laplace(joint(X) / (2 * LAM * w.sum()), H, np.ones((N, 1)), np.ones((7, 1))), rtol)


def test_softmax_ties_its_outputs_and_holds_their_common_constant(rtol):
    X, y, _ = sample()
    labels = np.digitize(y, [0, 1])
    post = rk.posterior(rk.RBF(), X, labels, loss=rk.losses.Softmax(), penalty=LAM, outputs=3, intercept=True)
    H = block_diag(*(np.diag(p) - np.outer(p, p) for p in softmax(np.asarray(post.solution(X), float), 1)))
    contrasts = np.array([[1, 1], [-1, 1], [0, -2]])
    B, new = (np.tile(contrasts, (rows, 1)) for rows in (N, 7))
    assert post.cov(NEW).shape == (7, 3, 7, 3)
    assert_matches(post, laplace(np.kron(joint(X), np.eye(3)) / (2 * LAM * N), H, B, new), rtol)


@pytest.mark.slow
@pytest.mark.parametrize("scales", [(1.0,), (1.0, 0.5)])
def test_outputs_that_are_not_tied_are_independent(scales):
    X, y, _ = sample()
    kernel = list(map(rk.RBF, scales)) if len(scales) > 1 else rk.RBF()
    options = {"loss": rk.losses.Squared(), "penalty": LAM, "outputs": 2, "dispersion": 0.5}
    post = rk.posterior(kernel, X, np.stack([y, y**2], 1), **options)
    K = sum(
        np.kron(joint(X, scale), np.diag(e)) for scale, e in zip(np.resize(scales, 2), np.eye(2), strict=True)
    )
    assert_matches(post, laplace(K * 0.5 / (2 * LAM * N), 4 * np.eye(2 * N)))
    draws = np.reshape(post.sample(NEW, 20_000, key=3) - post.solution(NEW)[None], (20_000, -1))
    np.testing.assert_allclose(draws.T @ draws / len(draws), np.reshape(post.cov(NEW), (14, 14)), atol=0.02)


def test_a_basis_has_a_flat_prior():
    X, y, _ = sample()
    post = rk.posterior(rk.RBF(), X, y, loss=squared, penalty=LAM, intercept=True, basis=lambda x: x)
    B, new = (np.hstack([np.ones((len(own), 1)), own]) for own in (X, NEW))
    noise = N * float(post.solution.objective) / (N - 3)
    assert_matches(post, laplace(joint(X) * noise / (LAM * N), np.eye(N) / noise, B, new))


@pytest.mark.parametrize("scale", [1e-4, 1e3])
def test_an_estimated_dispersion_counts_rows_as_weighted_least_squares_does(scale):
    X, y, w = sample()
    options = {"loss": squared, "penalty": 1e6, "intercept": True, "basis": lambda x: x}
    post = rk.posterior(rk.RBF(), X, y, weights=scale * w, **options)
    peer = sm.WLS(y[w > 0], sm.add_constant(X[w > 0]), scale * w[w > 0]).fit()
    assert float(post.dispersion) / 2 == pytest.approx(peer.scale, rel=1e-4)
    np.testing.assert_allclose(post.std(NEW), peer.get_prediction(sm.add_constant(NEW)).se_mean, 1e-4)


@pytest.mark.parametrize(
    "more",
    [
        {},
        *(pytest.param(own, marks=pytest.mark.full) for own in ({"centers": NEW}, {"basis": [jnp.sin] * 2})),
    ],
)
def test_each_output_has_the_posterior_that_it_would_have_alone(more, tmp_path):
    X, y, w = sample()
    Y, options = np.stack([y, 100 * y**2], 1), {"penalty": LAM, "weights": w, "intercept": True} | more
    rk.save(tmp_path / "both", rk.posterior(rk.RBF(), X, Y, loss=rk.losses.Squared(), outputs=2, **options))
    post, options = rk.load(tmp_path / "both"), options | ({"basis": jnp.sin} if "basis" in more else {})
    alone = [rk.posterior(rk.RBF(), X, own, loss=squared, **options) for own in Y.T]
    np.testing.assert_allclose(post.dispersion, [own.dispersion for own in alone], 1e-4)
    assert_matches(
        post, sum(np.kron(own.cov(NEW), np.diag(e)) for own, e in zip(alone, np.eye(2), strict=True))
    )
    np.testing.assert_allclose(np.std(post.sample(NEW, 5000), 0), post.std(NEW), 0.05)


def test_a_coupled_loss_on_many_rows_is_refused_before_it_is_fitted(monkeypatch):
    monkeypatch.setattr("jaxrkhs.api.posterior.examine_loss", None)
    x = np.linspace(0, 6, 200_000)
    with pytest.raises(rk.TooLargeError, match=r"A Coupled loss.*200000"):
        rk.posterior(rk.RBF(), x, {"time": x, "event": x > 1}, loss=rk.losses.Cox(), penalty=LAM, centers=20)


def test_what_centres_cannot_express_keeps_its_prior_variance():
    X, y, w = sample("signs")
    options = {"loss": CASES["logistic"].loss, "penalty": LAM, "weights": w, "intercept": True}
    post = rk.posterior(rk.RBF(), X, y, centers=X[:8], **options)
    K, f = joint(X) / (2 * LAM * w.sum()), np.asarray(post.solution(X), float)
    Q = K[:, :8] @ np.linalg.solve(K[:8, :8], K[:8])
    within = laplace(Q, np.diag(w * expit(f) * expit(-f)), np.ones((N, 1)), np.ones((7, 1)))
    assert_matches(post, within + (K - Q)[N:, N:], 1e-3)


@pytest.mark.slow
def test_a_loss_that_is_not_convex_keeps_its_negative_curvature():
    X, y, _ = sample()
    y[::9] += 1.5
    post = rk.posterior(rk.RBF(), X, y, loss=lambda y, f: jnp.log1p(4 * (y - f) ** 2), penalty=0.03)
    r2 = 4 * (y - np.asarray(post.solution(X), float)) ** 2
    assert np.sum(r2 > 1) > 3
    assert_matches(post, laplace(joint(X) / (2 * 0.03 * N), np.diag(8 * (1 - r2) / (1 + r2) ** 2)), 1e-3)


@pytest.mark.slow
def test_a_coupled_loss_has_a_full_hessian():
    X, y, _ = sample()
    loss = rk.losses.Coupled(lambda y, f: jnp.mean(jnp.diff(y - f) ** 2))
    post = rk.posterior(rk.RBF(), X, y, loss=loss, penalty=LAM)
    steps = np.diff(np.eye(N), axis=0)
    assert_matches(post, laplace(joint(X) / (2 * LAM * N), 2 * N / (N - 1) * steps.T @ steps), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("centres", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_observed_slopes_narrow_the_posterior(centres):
    (x, noise, _), new = line(), np.linspace(-1, 1, 5, dtype="f")
    slopes = rk.Term(x[:10], np.cos(x[:10]), loss=squared, observe=lambda f, x: jax.grad(f)(x)[0])
    options = {"centers": np.linspace(-1.6, 1.6, 13)} if centres else {}
    options |= {"loss": squared, "penalty": LAM, "terms": [slopes], "dispersion": 0.1}
    post = rk.posterior(rk.RBF(SCALE), x, np.sin(x) + 0.1 * noise, **options)
    sites = (x, 0), (x[:10], 1), (new, 0)
    K = np.block([[rbf_block(*a, *b) for b in sites] for a in sites]) * 0.1 / (2 * LAM * len(x))
    H = np.diag(np.repeat([2, 2 * len(x) / 10], [len(x), 10])) / 0.1
    assert_matches(post, laplace(K, H), 0.05 if centres else 1e-3, new)


@pytest.mark.slow
def test_strings():
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abc"), rng.integers(3, 9))) for _ in range(24)]
    y, kernel = np.array([word.count("ab") for word in words[:20]]), rk.KmerSpectrum(2)
    post = rk.posterior(kernel, words[:20], y, loss=squared, penalty=LAM, dispersion=2)
    assert_matches(
        post, laplace(np.asarray(rk.gram(kernel, words), float) / (20 * LAM), np.eye(20)), X=words[20:]
    )


def test_a_constant_in_a_quadratic_loss_does_not_move_the_dispersion():
    X, y, _ = sample()
    plain = rk.posterior(rk.RBF(), X, y, loss=squared, penalty=LAM)
    small = rk.posterior(rk.RBF(), X, 1e-4 * y, loss=lambda y, f: (y - f) ** 2 + 0.9, penalty=LAM)
    assert float(small.dispersion) == pytest.approx(1e-8 * float(plain.dispersion), rel=1e-3)


def test_a_default_dispersion_that_the_residuals_deny_warns():
    X, y, _ = sample()
    tied = {
        "loss": lambda y, f: jnp.sum((y - f) ** 2) + 0.01 * jnp.sum(y - f) ** 2,
        "penalty": LAM,
        "outputs": 2,
    }
    with pytest.warns(UserWarning, match="ties the columns of y to one dispersion"):
        rk.posterior(rk.RBF(), X, np.stack([y, 100 * y], 1), **tied)
    with pytest.raises(ValueError, match="dispersion differs between outputs"):
        rk.posterior(rk.RBF(), X, np.stack([y, y], 1), dispersion=[1, 2], **tied)
    options = {"loss": rk.losses.Huber(50.0), "penalty": LAM}
    with pytest.warns(UserWarning, match="residuals suggest"):
        rk.posterior(rk.RBF(), X, 100 * y, **options)
    assert rk.posterior(rk.RBF(), X, 100 * y, dispersion=1, **options).dispersion == 1


def test_an_intercept_that_no_row_bounds_is_not_held_fixed():
    X, options = sample()[0], {"loss": CASES["logistic"].loss, "penalty": LAM, "intercept": True}
    with pytest.warns(rk.ConvergenceWarning, match="not attained"):
        assert rk.posterior(rk.RBF(), X, np.ones(N), **options).std(NEW).min() > 1e4


def test_tiny_variances_are_right_in_float32_or_else_warn():
    X = np.linspace(0, 6, N, dtype="f")[:, None]
    options = {"loss": squared, "penalty": 1e-8, "dispersion": 2e-8 * N, "tol": 0.5}
    expected = laplace(rbf(np.vstack([X, X]), None, 0.3), np.eye(N) / (1e-8 * N))
    assert_matches(rk.posterior(rk.RBF(0.3), X, np.sin(X[:, 0]), **options), expected, 1e-3, X)
    own = lambda x, z: jnp.exp(-jnp.sum((x - z) ** 2) / 0.18)
    assert_matches(rk.posterior(own, X, np.sin(X[:, 0]), **options), expected, 1e-3, X)
    options |= {"penalty": 1e-17, "dispersion": 2e-17 * N}
    with pytest.warns(rk.PrecisionWarning, match="variances are so far below"):
        assert np.all(rk.posterior(rk.RBF(0.1), X, np.sin(X[:, 0]), **options).std(X) > 0)


@pytest.mark.parametrize("name", ["hinge", "absolute", "insensitive", "slight_kink"])
def test_a_kink_is_refused(name):
    X, y, _ = sample(CASES[name].targets)
    with pytest.raises(ValueError, match=r"loss has a kink.*rk\.conformal"):
        rk.posterior(rk.RBF(), X, y, loss=CASES[name].loss, penalty=LAM)


def test_bad_arguments_name_their_cause():
    X, y, _ = sample()
    call = lambda **options: rk.posterior(rk.RBF(), X, y, **({"loss": squared, "penalty": LAM} | options))
    for options, message in [
        ({"penalty": rk.penalties.Ball(1.0)}, "penalty is Ball"),
        ({"dispersion": 0}, "dispersion is 0"),
        ({"dispersion": [1, 2]}, "dispersion has shape"),
        ({"constraints": [rk.Constraint(X, low=0)]}, "constraints leave no"),
        ({"folds": 3}, "folds is not an argument"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call(**options)
    with pytest.raises(TypeError, match="needs concrete values"):
        jax.grad(lambda x: call().std(x).sum())(NEW)
    with pytest.raises(rk.TooLargeError, match=r"use \.std"):
        call().cov(np.zeros((10**6, 2), "f"))
