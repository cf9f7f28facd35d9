"""Fits whose losses, observations or maps would fool a plain sample of them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrkhs as rk
from bench import proofs
from jaxrkhs.kernels import prepare
from jaxrkhs.objectives.probe.diagnosis import Kind
from jaxrkhs.objectives.probe.examine import examine_loss
from jaxrkhs.objectives.probe.places import row_places
from jaxrkhs.objectives.recording import record_loss
from jaxrkhs.operators.observed.switches import switching_points

from ..helpers import CASES, fit_quietly, jit, rbf, sample, squared

X, Y, _ = sample()
KEY = jax.random.key(0)
mse = lambda e: jnp.mean(e**2)


def mixture(y, f):
    return -jnp.logaddexp(np.log(0.02) - ((y - f) / 5) ** 2 / 2, np.log(9) - ((y - f + 10) / 0.1) ** 2 / 2)


def dip_in_two_outputs(y, f):
    return jnp.sum((y - f) ** 2) - 900 * jnp.exp(-jnp.sum((f - jnp.array([20, -7])) ** 2) / 1e-4)


def well_in_two_outputs(y, f):
    return jnp.sum((y - f) ** 2) + (f[0] - f[1]) ** 2 - 30 * (abs(f[0] - 20) < 1e-2)


BASINS = rk.losses.Coupled(lambda y, f: jnp.minimum(mse(y - f) + 1, mse(y + 3 - f)))


@pytest.mark.parametrize(("loss", "outputs"), [(mixture, None), (BASINS, None), (dip_in_two_outputs, 2)])
def test_a_second_basin_leaves_no_gap(loss, outputs):
    sol = fit_quietly(rk.RBF(), X, Y, loss=loss, penalty=1e-4, outputs=outputs, max_steps=5)
    assert np.isnan(sol.gap) and not sol.proved


@pytest.mark.slow
@pytest.mark.parametrize("loss", [mixture, BASINS])
def test_a_second_basin_is_found_under_jit(loss):
    sol = jit(lambda y: rk.fit(rk.RBF(), X, y, loss=loss, penalty=1e-4, max_steps=5, warn=False))(Y)
    assert sol.status == rk.Status.INVALID and not sol.proved


@pytest.mark.parametrize("seed", [1, 2, 8])
def test_a_planted_dip_leaves_no_gap(seed):
    assert np.isnan(proofs.fit_with_dip(seed).gap)


def test_a_flat_well_high_up_is_found_in_a_loss_of_two_outputs():
    assert examine_loss(record_loss(well_in_two_outputs, Y, None, len(Y), 2), False).kind != Kind.CONVEX


def test_a_proved_loss_is_not_sampled(monkeypatch, tmp_path):
    for module in ("convexity", "diagnosis", "assumed"):
        monkeypatch.setattr(f"jaxrkhs.objectives.probe.{module}.faults", None)
    fit = lambda y: rk.fit(rk.RBF(), X, y, loss=CASES["absolute"].loss, penalty=1e-2)
    rk.save(tmp_path / "fit", sol := fit(Y))
    assert sol.proved and sol.converged and rk.load(tmp_path / "fit").proved
    assert jax.make_jaxpr(lambda y: fit(y).proved)(Y).out_avals[0].dtype == bool


def test_a_convex_loss_without_a_proof_keeps_its_gap():
    sol = rk.fit(rk.RBF(), X, Y, loss=lambda y, f: (y - f) * jnp.arctan(y - f), penalty=1e-2)
    assert sol.converged and 0 <= sol.gap < 1e-3 and not sol.proved


@pytest.mark.parametrize(
    "observe",
    [
        lambda f, x: jnp.clip(f(x), -2e4, 2e4),
        lambda f, x: jnp.where((f(x) > 2) & (f(x) < 4), 2, f(x)),
        lambda f, x: jnp.minimum(jax.grad(f)(x)[0], 1e9),
        lambda f, x: jax.lax.fori_loop(0, 2, lambda i, total: total + jnp.minimum(f(x + i), 1e9), 0.0),
    ],
)
def test_an_observation_that_bends_anywhere_is_refused(observe):
    with pytest.raises(ValueError, match="not linear"):
        rk.fit(rk.RBF(), X, 5e4 * Y, loss=squared, observe=observe, penalty=1e-2)


@pytest.mark.parametrize(
    "observe",
    [
        lambda f, x: (s := 2 * jnp.array([f(x), x[0]]))[0] * jnp.cos(s[1]),
        lambda f, x: (s := x.at[0].set(f(x)))[0] * jnp.cos(s[1]),
        lambda f, x: jax.jvp(lambda t: jnp.sin(x[0] + t * f(x)), (0.0,), (1.0,))[1],
        lambda f, x: jax.lax.fori_loop(0, 2, lambda i, total: total + f(x) * jnp.cos(x[i]), 0.0),
        lambda f, x: f(x) * jax.random.uniform(KEY) * jnp.nanmean(x),
    ],
)
def test_what_bends_only_the_point_is_linear(observe):
    sol = rk.fit(rk.RBF(), X, Y, loss=squared, observe=observe, penalty=1e-2)
    w = np.array([observe(lambda _: 1.0, jnp.asarray(x)) for x in X], float)
    alpha = np.linalg.solve(np.outer(w, w) * rbf(X) + 1e-2 * len(X) * np.eye(len(X)), Y)
    np.testing.assert_allclose(sol(X), rbf(X) @ (w * alpha), atol=1e-3)


def test_a_map_need_be_smooth_only_between_the_points():
    ordered = np.sort(X, 1)
    for transform in (lambda x: jnp.log(x[1:] - x[:1]), lambda x: jnp.abs(x[1:] - x[:1])):
        assert switching_points(prepare(rk.RBF().after(transform), X)[0], ordered) is None
        places = switching_points(prepare(rk.RBF().after(transform), X)[0], X)
        np.testing.assert_allclose(*places.T, atol=1e-5)


def shaped(transform, constraint, x):
    return rk.fit(
        rk.RBF().after(transform), x, np.abs(x), loss=squared, constraints=[constraint(x)], penalty=1e-2
    )


@pytest.mark.parametrize(
    ("transform", "constraint"),
    [
        (jnp.abs, rk.constraints.Convex),
        (jnp.floor, rk.constraints.Increasing),
        (jax.nn.elu, rk.constraints.Convex),
    ],
)
def test_a_rough_map_under_a_derivative_is_refused(transform, constraint):
    with pytest.raises(ValueError, match="too rough"):
        shaped(transform, constraint, np.linspace(-2.1, 2.3, 24))


@pytest.mark.parametrize(
    ("transform", "start"),
    [
        (jnp.abs, 0.1),
        (jax.nn.elu, -2.1),
        (jax.nn.softplus, -2.1),
        (jnp.sinc, -0.9),
        (lambda x: jax.scipy.stats.norm.logcdf(5 * x), -2.1),
    ],
)
def test_a_map_need_be_smooth_only_as_far_as_it_is_used(transform, start):
    assert shaped(transform, rk.constraints.Increasing, np.linspace(start, 2.3, 24)).converged


def test_traced_arguments_give_the_same_places():
    def places(y):
        rows, points = row_places(record_loss(mixture, y, None, len(y), None))
        return points - jnp.asarray(y)[rows]

    for found in (places(Y), jit(places)(Y), jit(jax.vmap(places))(np.stack([Y, -Y]))[1]):
        assert np.sum(np.abs(found - 10) < 1e-4) >= 16
