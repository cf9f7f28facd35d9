"""What `tune` learns."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxrkhs as rk
from bench.tuning import relevance
from tests.helpers import CASES, N, sample, squared

X, y, _ = sample()
absolute = CASES["absolute"].loss


def tune(kernel=None, points=X, targets=y, **options):
    return rk.tune(kernel or rk.RBF(), points, targets, **({"loss": squared, "penalty": 1e-2} | options))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"criterion": "cv", "folds": 2}, {"criterion": "joint"}])
def test_the_one_useful_input_gets_the_shortest_lengthscale(options):
    rng = np.random.default_rng(0)
    points, queries = rng.normal(size=(2, 120, 5))
    targets = np.sin(2 * points[:, 0]) + 0.1 * rng.standard_t(2, 120)
    error = lambda sol: np.linalg.norm(sol(queries) - np.sin(2 * queries[:, 0]))
    isotropic = lambda length: rk.path(
        rk.RBF([length] * 5), points, targets, loss=absolute, penalties=[1e-2, 1e-3]
    )
    sol = tune(rk.RBF([1.0] * 5), points, targets, loss=absolute, **options)
    assert np.argmin(sol.kernel.lengthscale) == 0
    assert error(sol) <= min(error(other) for length in (1.0, 2.0, 4.0) for other in isotropic(length)) / 2


@pytest.mark.slow
@pytest.mark.parametrize(("n", "d"), [(120, 5), pytest.param(300, 8, marks=pytest.mark.full)])
def test_useless_inputs_get_the_longest_lengthscales(n, d):
    by_cv, jointly = relevance(0, (1.0, 2.0, 4.0), n, d)
    assert by_cv["found"] and jointly["found"]
    assert by_cv["error"] <= by_cv["grid_error"] / 2


@pytest.mark.slow
@pytest.mark.parametrize("criterion", ["cv", "loo", "evidence", "joint"])
def test_noise_is_not_interpolated(criterion):
    for seed in range(3):
        points, noise = np.random.default_rng(seed).normal(size=(2, 20))
        sol = tune(1.0 * rk.RBF(), points, noise, criterion=criterion, penalty=0.05)
        assert np.mean((sol(points) - noise) ** 2) > 0.15 * np.mean(noise**2)


@pytest.mark.slow
def test_a_start_far_from_the_datas_scale():
    expected = tune(folds=2).tuning.score
    own = rk.kernel(lambda x, z, g: jnp.exp(-g * jnp.sum((x - z) ** 2)), positive="g", g=1.0)
    for kernel, scale in ((rk.RBF(), 5000), (rk.RBF(), 1e-4), (own, 300)):
        assert_allclose(tune(kernel, X * scale, folds=2).tuning.score, expected, rtol=0.01)
    assert_allclose(tune(penalty=1e-12, folds=2).tuning.score, expected, rtol=0.01)


@pytest.mark.slow
def test_any_optimiser_reaches_the_same_optimum(compilations, capsys):
    options = {"targets": np.sin(3 * X[:, 0]) + 0.3 * np.cos(np.arange(N)), "criterion": "loo"}
    tune(max_steps=1, **options)
    compilations.clear()
    default = tune(progress=True, **options)
    assert len(compilations) <= 1  # The optimiser's update.
    assert "score" in capsys.readouterr().err
    assert default.tuning.score <= 1.001 * default.tuning.history.min() < default.tuning.history[0] * 1.001
    assert default.tuning.parameters == {"lengthscale": default.kernel.lengthscale, "penalty": default.lam}
    for optimizer in (optax.adam(0.1), optax.lbfgs()):
        assert_allclose(tune(optimizer=optimizer, **options).tuning.score, default.tuning.score, rtol=2e-3)


def test_an_optimiser_that_overshoots_warns():
    with pytest.warns(rk.ConvergenceWarning, match="lower its learning rate"):
        tune(criterion="evidence", optimizer=optax.sgd(1e3))


@pytest.mark.quick
def test_freeze_and_bounds():
    k = 0.5 * rk.RBF([1.0, 1.0]) + 0.5 * rk.Linear()
    sol = tune(k, freeze=["kernels.1", "penalty"], bounds={"kernels.0.kernel.lengthscale": (None, [0.3, 9])})
    found = rk.parameters(sol.kernel)
    assert (found["kernels.1.scale"], sol.lam) == (0.5, np.float32(1e-2))
    assert list(sol.tuning.parameters) == ["kernels.0.kernel.lengthscale", "kernels.0.scale"]
    assert_allclose(found["kernels.0.kernel.lengthscale"][0], 0.3, rtol=1e-5)


@pytest.mark.slow
def test_the_weights_of_a_sum():
    sol = tune(
        1.0 * rk.Linear().on([0]) + 1.0 * rk.Linear().on([1]), targets=X[:, 1] + 0.1 * np.cos(np.arange(N))
    )
    assert sol.kernel.kernels[1].scale > 30 * sol.kernel.kernels[0].scale


def test_a_feature_map():
    targets = np.sin(2 * (X[:, 0] - X[:, 1]))
    k = rk.RBF().after(eqx.nn.Linear(2, 1, use_bias=False, key=jax.random.key(1)))
    sol = tune(k, targets=targets + 0.1 * np.cos(np.arange(N)), criterion="evidence")
    (weight,) = sol.tuning.parameters["fn.weight"]
    assert_allclose(weight[0] / weight[1], -1, atol=0.05)


@pytest.mark.slow
def test_the_losses_own_parameters():
    """The score asks for the 0.8 quantile, and the loss learns to give it."""
    tilted = lambda y, f, tau: jnp.maximum(tau * (y - f), (tau - 1) * (y - f))
    options = {
        "loss_parameters": {"tau": 0.3},
        "score": rk.losses.Pinball(0.8),
        "freeze": "lengthscale",
        "max_steps": 15,
        "folds": 2,
    }
    for loss, bounds in ((rk.losses.Pinball(), None), (tilted, {"loss.tau": (0.05, 0.95)})):
        sol = tune(loss=loss, bounds=bounds, intercept=True, **options)
        assert 0.65 < sol.tuning.parameters["loss.tau"] < 0.95


@pytest.mark.slow
def test_a_subset_keeps_n_lambda():
    rows = np.arange(30)
    part, whole = (
        tune(points=X[rows], targets=y[rows], penalty=1e-2 * N / 30, criterion="loo"),
        tune(subset=rows, criterion="loo"),
    )
    assert len(whole.alpha) == N
    assert_allclose(
        [N * whole.lam, whole.kernel.lengthscale], [30 * part.lam, part.kernel.lengthscale], rtol=0.05
    )


@pytest.mark.slow
def test_other_penalties_and_several_outputs():
    # With the kernel fixed, a radius and a λ choose from the same path.
    ball = tune(penalty=rk.penalties.Ball(1.0), freeze="lengthscale", max_steps=8, folds=2)
    assert_allclose(ball.tuning.score, tune(freeze="lengthscale", folds=2).tuning.score, rtol=0.1)
    targets = np.column_stack([np.sin(4 * X[:, 0]), X[:, 0]]) + 0.1 * np.cos(np.arange(N))[:, None]
    sol = tune([rk.RBF(), rk.RBF()], X[:, 0], targets, loss=rk.losses.Squared(), max_steps=8, folds=2)
    assert sol.kernel[1].lengthscale > 2 * sol.kernel[0].lengthscale


@pytest.mark.slow
def test_joint_holds_lambda_and_the_mean_diagonal():
    sol = tune(2.0 * rk.RBF() + 1.0 * rk.Linear(), criterion="joint")
    assert sol.lam == np.float32(1e-2)
    assert_allclose(rk.gram_diag(sol.kernel, X).mean(), 2 + np.mean(np.sum(X**2, 1)), rtol=1e-4)
    assert_allclose(sol.objective, sol.tuning.score, rtol=1e-2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"criterion": "aic"}, "criterion is 'aic'"),
        (
            {"freeze": ["length"]},
            r"freeze names 'length', but the parameters are \['lengthscale', 'penalty'\]",
        ),
        ({"freeze": ["lengthscale", "penalty"]}, "nothing to tune"),
        ({"bounds": {"penalty": (2, 1)}}, r"bounds\['penalty'\] is \(2, 1\)"),
        ({"bounds": (1, 2)}, "Pass a dict"),
        ({"folds": 1}, "folds is 1"),
        ({"folds": [([0, 1], [1, 2])]}, "overlap"),
        ({"folds": [([0], [99])]}, "splits of 48 rows"),
        ({"subset": [99]}, "subset is not"),
        ({"subset": np.arange(N) % 2}, "distinct row numbers"),
        ({"penalty": 0}, "penalty is 0"),
        ({"loss_parameters": {"delta": 1.0}}, "needs a separate score"),
        ({"score": lambda y, f: y * f <= 0}, "score has no slope"),
        ({"loss": lambda y, f: y * f <= 0}, "Tune with a surrogate"),
        ({"optimizer": "adam"}, "optimizer is 'adam'"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tune(**options)
