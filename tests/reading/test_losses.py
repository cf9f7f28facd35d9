"""What is read from losses as users write them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.nn import log_sigmoid, log_softmax, logsumexp, relu, sigmoid, softmax, softplus
from jax.numpy import exp, log, log1p, maximum, minimum, sqrt, where
from jax.scipy.special import gammaln, log_ndtr
from jax.scipy.stats import norm, poisson

import jaxrkhs as rk
from bench import proofs
from jaxrkhs.objectives.probe.places import row_places
from jaxrkhs.objectives.probe.reading import is_quadratic, read_loss
from jaxrkhs.objectives.recording import record_loss
from jaxrkhs.reading.rules import NO

N, _RNG = 12, np.random.default_rng(0)
TARGETS = {
    "real": _RNG.normal(size=N),
    "signs": np.resize([-1.0, 1], N),
    "bits": np.resize([0.0, 1], N),
    "counts": np.arange(N) % 5.0,
    "positive": _RNG.exponential(size=N),
    "classes": np.arange(N) % 3,
    "vectors": _RNG.dirichlet(np.ones(3), N),
    "fields": {"y": _RNG.normal(size=N), "w": _RNG.exponential(size=N), "seen": np.arange(N) % 2},
}
L = rk.losses

SMOOTH = {
    "real": [
        L.Squared(),
        L.Huber(0.3),
        L.Expectile(0.8),
        lambda y, f: (y - f) * (y - f),
        lambda y, f: f**2 - 2 * y * f,
        lambda y, f: abs(y - f) ** 1.5,
        lambda y, f: abs(y - f) ** 3,
        lambda y, f: (y - f) ** 4,
        lambda y, f: where(abs(y - f) < 0.2, (y - f) ** 2 / 2, 0.2 * (abs(y - f) - 0.1)),
        lambda y, f: where(y > f, 0.8, 0.2) * (y - f) ** 2,
        lambda y, f: abs(0.8 - (y < f)) * (y - f) ** 2,
        lambda y, f: 0.3**2 * (sqrt(1 + ((y - f) / 0.3) ** 2) - 1),
        lambda y, f: jnp.hypot(1.0, y - f),
        lambda y, f: log(jnp.cosh(y - f)),
        lambda y, f: exp(y - f) - (y - f) - 1,
        lambda y, f: -norm.logpdf(y, f, 0.5),
        lambda y, f: optax.l2_loss(f, y),
        lambda y, f: optax.squared_error(f, y),
        lambda y, f: optax.huber_loss(f, y, delta=0.3),
        lambda y, f: optax.log_cosh(f, y),
    ],
    "signs": [
        L.Logistic(),
        L.SquaredHinge(),
        lambda y, f: relu(1 - y * f) ** 2,
        lambda y, f: softplus(-y * f),
        lambda y, f: log1p(exp(-y * f)),
        lambda y, f: log(1 + exp(-y * f)),
        lambda y, f: -log_sigmoid(y * f),
        lambda y, f: -log(sigmoid(y * f)),
        lambda y, f: exp(-y * f),
        lambda y, f: -log_ndtr(y * f),
    ],
    "bits": [
        lambda y, f: softplus(f) - y * f,
        lambda y, f: -y * log(sigmoid(f)) - (1 - y) * log(1 - sigmoid(f)),
        lambda y, f: maximum(f, 0) - f * y + log1p(exp(-abs(f))),
        lambda y, f: optax.sigmoid_binary_cross_entropy(f, y),
    ],
    "counts": [
        L.Poisson(),
        lambda y, f: exp(f) - y * f + gammaln(y + 1),
        lambda y, f: -poisson.logpmf(y, exp(f)),
        lambda y, f: -y * exp(-0.5 * f) / -0.5 + exp(0.5 * f) / 0.5,  # Tweedie.
        lambda y, f: (y + 2) * jnp.logaddexp(log(2.0), f) - y * f,  # Negative binomial.
    ],
    "positive": [lambda y, f: y * exp(-f) + f, lambda y, f: 2 * (log(exp(f) / y) + y / exp(f) - 1)],
    "fields": [
        lambda y, f: y["w"] * (y["y"] - f) ** 2,
        lambda y, f: where(y["seen"], (y["y"] - f) ** 2 / 2, -norm.logcdf(f - y["y"])),
        lambda y, f: optax.huber_loss(f, y["y"], delta=y["w"]),
    ],
    "classes": [
        L.Softmax(),
        lambda y, f: logsumexp(f) - f[y],
        lambda y, f: -log_softmax(f)[y],
        lambda y, f: log(exp(f).sum()) - f[y],
        lambda y, f: optax.softmax_cross_entropy_with_integer_labels(f, y),
    ],
    "vectors": [
        lambda y, f: jnp.sum((y - f) ** 2),
        lambda y, f: (y - f) @ (y - f),
        lambda y, f: optax.softmax_cross_entropy(f, y),
    ],
}
KINKED = {
    "real": [
        L.Absolute(),
        L.Pinball(0.9),
        L.EpsilonInsensitive(0.1),
        lambda y, f: where(y > f, y - f, f - y),
        lambda y, f: maximum(0.9 * (y - f), -0.1 * (y - f)),
        lambda y, f: (y - f) * (0.9 - (y < f)),
        lambda y, f: 0.9 * relu(y - f) + 0.1 * relu(f - y),
        lambda y, f: relu(abs(y - f) - 0.1),
        lambda y, f: where(abs(y - f) < 0.1, 0, abs(y - f) - 0.1),
        lambda y, f: (y - f) ** 2 + 1e-4 * abs(f - 37),
    ],
    "signs": [
        L.Hinge(),
        lambda y, f: relu(1 - y * f),
        lambda y, f: where(y * f < 1, 1 - y * f, 0),
        lambda y, f: jnp.clip(1 - y * f, min=0),
        lambda y, f: optax.hinge_loss(f, y),
    ],
    "classes": [
        lambda y, f: jnp.max(f + (jnp.arange(3) != y)) - f[y],
        lambda y, f: optax.losses.multiclass_hinge_loss(f, y.astype(int)),
    ],
    "vectors": [lambda y, f: jnp.linalg.norm(y - f), lambda y, f: jnp.max(abs(y - f))],
}


@jax.custom_jvp
def _wrongly_sloped(e):
    return e**2


_wrongly_sloped.defjvp(lambda e, t: (e[0] ** 2, -2 * e[0] * t[0]))


def _through_a_reference(e):
    reference = jax.new_ref(jnp.zeros_like(e))
    reference[...] = e
    return e**2 - 2 * reference[...] ** 2


UNPROVED = {
    "real": [
        lambda y, f: log1p((y - f) ** 2),
        lambda y, f: minimum((y - f) ** 2, 1e6),
        lambda y, f: sqrt(abs(y - f)),
        lambda y, f: y * f**2,
        lambda y, f: where(abs(y - f) < 0.2, (y - f) ** 2 / 2, 0.2 * abs(y - f)),  # It jumps.
        lambda y, f: where(abs(y - f) < 1, (y - f) ** 2, abs(y - f)),  # Its slope falls.
        lambda y, f: where(f == 3, -1, (y - f) ** 2),
        lambda y, f: where(abs(f) > 1, f**2, jnp.inf),
        lambda y, f: (y - f) ** 2 - 1e-3 * exp(-(((f - 50) / 1e-4) ** 2)),
        lambda y, f: (y - jnp.floor(f)) ** 2,
        lambda y, f: (y - f.astype(int)) ** 2,
        lambda y, f: (y - f) * jax.lax.stop_gradient(y - f),
        lambda y, f: _wrongly_sloped(y - f),
        lambda y, f: _through_a_reference(y - f),
        lambda y, f: (y - f) ** where(y > 0, 2.0, 3.0),
        lambda y, f: jnp.nansum(f - log(f)),
        lambda y, f: jnp.fmax(y, -log(f)),
        lambda y, f: (y - 1 / (0.0 + exp(f))) ** 2,
        lambda y, f: (1 - abs(1j * (y + 9))) * f**2,
        lambda y, f: (y - f) ** 2 - 2 ** f.astype(jnp.float16),
        lambda y, f: (y - f) ** 2 + abs((f > y).astype(int) - (f < y).astype(int)),
        lambda y, f: jax.scipy.special.i0(y - f),  # It has no rule.
        lambda y, f: jax.lax.fori_loop(0, 3, lambda _, u: jnp.sin(u), y - f),
    ],
    "signs": [
        L.ZeroOne(),
        lambda y, f: jnp.clip(1 - y * f, -0.5, 1) + ((1 - y * f) + (1 - y * f)),
        lambda y, f: sigmoid(-y * f),
        lambda y, f: jnp.clip(1 - y * f, 0, 2),
    ],
    "bits": [lambda y, f: (y - sigmoid(f)) ** 2, lambda y, f: optax.sigmoid_focal_loss(f, y)],
    "classes": [lambda y, f: 1 - softmax(f)[y], lambda y, f: logsumexp(f - f.max())],
    "vectors": [
        lambda y, f: jnp.min((y - f) ** 2),
        lambda y, f: (y[0] - f[0] * f[1]) ** 2,
        lambda y, f: jnp.sum((y - f) ** jnp.arange(2, 5)),
        lambda y, f: where(jnp.sum(log(f)) > 0, 0, -jnp.sum(log(f))),
        lambda y, f: jnp.sum(exp(f).at[np.array([0, 5])].get(mode="fill", fill_value=-1e3)) ** 2,
        lambda y, f: jnp.sum(jnp.sin(jax.vmap(lambda a: jnp.logaddexp(a, f))(f[:2]))),
        lambda y, f: jnp.median(abs(y - f)),
        lambda y, f: jnp.sin(jnp.max(f[:0], initial=0) + f[0]),
    ],
}


def each(table):
    rows = [(name, loss) for name, losses in table.items() for loss in losses]
    return pytest.mark.parametrize(
        ("targets", "loss"), rows, ids=[f"{row[0]}-{i}" for i, row in enumerate(rows)]
    )


def term(loss, targets="real"):
    return record_loss(loss, TARGETS[targets], None, N, 3 if targets in ("classes", "vectors") else None)


@each(SMOOTH)
def test_smooth_convex_losses_are_proved(targets, loss):
    reading = read_loss(term(loss, targets))
    assert reading.proved is True and not reading.has_kinks


@each(KINKED)
def test_kinks_come_from_the_formula(targets, loss):
    reading = read_loss(term(loss, targets))
    assert reading.proved is True and reading.has_kinks


@each(UNPROVED)
def test_other_losses_are_not_proved(targets, loss):
    own = term(loss, targets)
    assert read_loss(own).proved is False
    rows, places = row_places(own)
    assert places.shape == (*rows.shape, *own.shape[1:]) and np.isfinite(places).all()


@pytest.mark.smoke
def test_functions_of_jax_that_guard_against_overflow_are_read():
    loss = lambda y, f: (
        logsumexp(f) - log_softmax(f)[y] + softplus(f[0]) + jnp.hypot(1.0, f[1]) - log_ndtr(f[2])
    )
    assert read_loss(term(loss, "classes")).proved
    assert read_loss(term(L.Logistic(), "signs")).kinked == NO


def test_coupled_losses_are_read_whole():
    pairs = lambda y, f: jnp.mean(softplus(-jnp.sign(y[:, None] - y[None]) * (f[:, None] - f[None])))
    for fn, convex in [(pairs, True), (lambda y, f: jnp.var(y - f), True), (lambda y, f: -jnp.var(f), False)]:
        assert read_loss(term(L.Coupled(fn))).proved is convex


def test_a_row_without_weight_does_not_count():
    y, loss = np.array([1.0, 2, -1]), lambda y, f: y * f**2
    assert read_loss(record_loss(loss, y, np.array([1.0, 1, 0]), 3, None)).proved
    assert not read_loss(record_loss(loss, y, np.array([1.0, 1, 1e-9]), 3, None)).proved


def test_a_proof_may_hang_on_the_signs_of_traced_numbers():
    proved = jax.jit(lambda y: read_loss(record_loss(lambda y, f: y * exp(-f) + f, y, None, 2, None)).proved)
    assert proved(np.array([0.0, 1e6])) and not proved(np.array([-1e-6, 1.0]))


def test_only_polynomials_of_degree_two_are_quadratic():
    assert all(is_quadratic(term(loss)) for loss in (L.Squared(), lambda y, f: -norm.logpdf(y, f, 0.5)))
    others = L.Huber(1e6), L.Expectile(0.6), lambda y, f: (y - f) ** 2 + 1e-12 * f**4, lambda y, f: y * f
    assert not any(is_quadratic(term(loss)) for loss in others)


def test_a_long_formula_is_read_in_one_pass():
    def doubled(y, f):
        u = abs(y - f)
        for _ in range(40):
            u = u + u
        return u - 2.0**39 * abs(y - f)

    def nested(y, f):
        u = y - f
        for i in range(150):
            u = maximum(u, 0.5 * u - i)
        return jnp.sin(u)

    assert read_loss(term(doubled)).proved and not read_loss(term(nested)).proved


def test_every_block_of_rows_is_read(monkeypatch):
    monkeypatch.setattr("jaxrkhs.objectives.probe.formula._BLOCK", 8)
    read = lambda y: read_loss(record_loss(lambda y, f: y * f**2, y, None, len(y), None)).proved
    assert read(np.arange(30.0)) and not read(np.append(np.arange(29.0), -1))


def test_no_proof_of_a_random_formula_is_false():
    verdicts = [proofs.check(seed) for seed in range(120)]
    assert not any(own.proved and not own.convex for own in verdicts)
    assert sum(own.proved for own in verdicts) > 25 and sum(not own.convex for own in verdicts) > 50
