"""Problems with observations, terms and constraints, each beside its form for cvxpy.

The reference matrices come from Hermite polynomials, and use no autodiff.
"""

from itertools import pairwise as pairs
from typing import NamedTuple

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial.hermite_e import hermeval
from scipy.special import erf

import jaxrkhs as rk
from tests.helpers import features, solve

SCALE, LAM = 0.4, 1e-3
absolute, squared = (lambda y, f: jnp.abs(y - f)), lambda y, f: jnp.sum((y - f) ** 2)


def rbf_block(x, a, z, b, scale=SCALE):
    """The derivative of order a in x and b in z, of the RBF kernel on a line."""
    r = (np.asarray(x, float)[:, None] - np.asarray(z, float)[None]) / scale
    return (-1) ** a * hermeval(r, np.eye(a + b + 1)[-1]) * np.exp(-(r**2) / 2) / scale ** (a + b)


def variables(*sites, outputs=(), scale=SCALE):
    """‖f‖², and for each (points, order) that derivative of f, in cvxpy."""
    Phi = features(np.block([[rbf_block(*a, *b, scale) for b in sites] for a in sites]))
    w, ends = cp.Variable((Phi.shape[1], *outputs)), np.cumsum([0, *(len(x) for x, _ in sites)])
    return cp.sum_squares(w), *(Phi[a:b] @ w for a, b in pairs(ends))


def line(n=40, seed=0):
    """Points that float32 holds exactly, noise, and a grid."""
    rng = np.random.default_rng(seed)
    return (
        rng.uniform(-1, 1, n).astype("f"),
        rng.normal(size=n).astype("f"),
        np.linspace(-1, 1, 16, dtype="f"),
    )


class Case(NamedTuple):
    X: object
    y: object
    options: dict
    optimum: object  # Of the penalty, as a function of ‖f‖².

    def fit(self, scale=SCALE, **more):
        return rk.fit(rk.RBF(scale), self.X, self.y, **({"penalty": LAM} | self.options | more))

    def best(self, Q=lambda norm2: LAM * norm2):
        return self.optimum(Q)


def at_its_points(shortcut):
    """The reference problems bound f on a grid, and not between its points."""
    return rk.Constraint(shortcut.X, observe=shortcut.observe, low=shortcut.low, high=shortcut.high)


def _shaped(constraint, order, signal, bounds, **size):
    x, noise, grid = line(**size)
    y = signal(x) + 0.3 * noise

    def optimum(Q):
        norm2, f, g = variables((x, 0), (grid, order))
        b = cp.Variable()
        return solve(cp.sum(cp.abs(y - f - b)) / len(x) + Q(norm2), bounds(g + b * (order == 0)))

    return Case(
        x, y, {"loss": absolute, "intercept": True, "constraints": [at_its_points(constraint(grid))]}, optimum
    )


def monotone(**size):
    return _shaped(
        rk.constraints.Increasing, 1, lambda x: x + 0.5 * np.sin(6 * x), lambda g: [g >= 0], **size
    )


def convex(**size):
    return _shaped(
        rk.constraints.Convex, 2, lambda x: np.abs(x) + 0.3 * np.sin(6 * x), lambda g: [g >= 0], **size
    )


def bounded(**size):
    between = lambda grid: rk.constraints.Between(grid, 0.5, 1.25)
    return _shaped(between, 0, lambda x: 1 + np.sin(3 * x), lambda g: [g >= 0.5, g <= 1.25], **size)


def pairwise(**size):
    (a, noise, _), b = line(**size), line(**size)[0][::-1] * np.float32(0.75)
    y = np.sign(np.sin(3 * a) - np.sin(3 * b) + 0.3 * noise)

    def optimum(Q):
        norm2, f, g = variables((a, 0), (b, 0))
        return solve(cp.sum(cp.pos(1 - cp.multiply(y, f - g))) / len(a) + Q(norm2))

    options = {"loss": rk.losses.Hinge(), "observe": lambda f, p: f(p[0]) - f(p[1])}
    return Case(np.stack([a, b], 1), y, options, optimum)


def multiclass(**size):
    x, noise, _ = line(**size)
    y = np.digitize(x + 0.25 * noise, [-0.3, 0.3])

    def optimum(Q):
        (norm2, f), own = variables((x, 0), outputs=(3,)), np.eye(3)[y]
        f = f + np.ones((len(x), 1)) @ cp.Variable((1, 3))
        return solve((cp.sum(cp.max(f + 1 - own, 1)) - cp.sum(cp.multiply(own, f))) / len(x) + Q(norm2))

    loss = lambda y, f: jnp.max(f + (jnp.arange(3) != y)) - f[y]
    return Case(x, y, {"loss": loss, "outputs": 3, "intercept": True}, optimum)


def distance(**size):
    """The length of a vector residual."""
    x, noise, _ = line(**size)
    y = np.stack([np.sin(3 * x) + 0.03 * noise, x**2 + 0.03 * noise[::-1]], 1)

    def optimum(Q):
        norm2, f = variables((x, 0), outputs=(2,))
        return solve(cp.sum(cp.norm(y - f, 2, 1)) / len(x) + Q(norm2))

    return Case(x, y, {"loss": lambda y, f: jnp.linalg.norm(y - f), "outputs": 2}, optimum)


def one_class(**size):
    x = line(**size)[0]

    def optimum(Q):
        (norm2, f), rho = variables((x, 0)), cp.Variable()
        return solve(cp.sum(cp.pos(rho - f)) / len(x) / 0.1 - rho + Q(norm2) * 500)

    loss = lambda y, f: jnp.maximum(0, f[1] - f[0]) / 0.1 - f[1]
    return x, loss, optimum


def interval_means(**size):
    """The reference integrates the kernel in closed form, where the fit has a quadrature."""
    start, noise, _ = line(**size)
    X, y = np.stack([start, start + np.float32(0.25)], 1), 2 + np.sin(3 * start) + 0.1 * noise
    nodes, weights = (own.astype(float) / 2 for own in np.polynomial.legendre.leggauss(6))
    mean = lambda f, x: weights @ jax.vmap(f)(x.mean() + (x[1] - x[0]) * nodes)

    def optimum(Q):
        (a, b), s = X.astype(float).T, np.sqrt(2) * SCALE
        twice = lambda d: s**2 / 2 * (np.sqrt(np.pi) * d / s * erf(d / s) + np.exp(-((d / s) ** 2)))
        G = lambda u, v: twice(u[:, None] - v[None])
        Phi = features((G(a, b) + G(b, a) - G(a, a) - G(b, b)) / np.outer(b - a, b - a))
        w = cp.Variable(Phi.shape[1])
        return solve(cp.sum_squares(y - Phi @ w - cp.Variable()) / len(y) + Q(cp.sum_squares(w)))

    return Case(X, y, {"loss": squared, "observe": mean, "intercept": True}, optimum)


def with_basis(**size):
    x, noise, _ = line(**size)
    y = 3 + 5 * x - 2 * x**2 + np.sin(6 * x) + 0.1 * noise**3

    def optimum(Q):
        norm2, f = variables((x, 0))
        f = f + np.vander(x.astype(float), 3) @ cp.Variable(3)
        return solve(cp.sum(cp.huber(y - f, 0.2)) / 2 / len(x) + Q(norm2))

    return Case(
        x, y, {"loss": rk.losses.Huber(0.2), "basis": lambda x: [x, x**2], "intercept": True}, optimum
    )


def quantiles(**size):
    x, noise, grid = line(**size)
    y, tau = np.sin(3 * x) + 0.3 * (1 + x) * noise, np.array([0.3, 0.5, 0.7])

    def optimum(Q):
        norm2, f, g = variables((x, 0), (grid, 0), outputs=(3,))
        b = cp.Variable((1, 3))
        e, g = y[:, None] - f - np.ones((len(x), 1)) @ b, g + np.ones((len(grid), 1)) @ b
        losses = cp.maximum(e @ np.diag(tau), e @ np.diag(tau - 1))
        return solve(cp.sum(losses) / len(x) + Q(norm2), [cp.diff(g, axis=1) >= 0])

    options = {"loss": rk.losses.Pinball(tau), "outputs": 3, "intercept": True}
    return Case(x, y, options | {"constraints": [at_its_points(rk.constraints.Ordered(grid))]}, optimum)


def slopes_and_values(**size):
    """Two terms, of which the first cannot see the intercept and has the basis only by its slope."""
    x, noise, grid = line(**size)
    y, w = 3 * np.cos(3 * x) + 2 + 0.3 * noise, np.arange(len(grid)) % 3

    def optimum(Q):
        (norm2, f, g), b = variables((x, 1), (grid, 0)), cp.Variable(2)
        values = w / w.sum() @ cp.square(np.sin(3 * grid) + 1 - g - b[0] - b[1] * grid)
        return solve(cp.sum_squares(y - f - b[1]) / len(x) + 10 * values + Q(norm2))

    values = rk.Term(grid, np.sin(3 * grid) + 1, loss=squared, weights=w, scale=10)
    options = {"loss": squared, "observe": lambda f, x: jax.grad(f)(x), "terms": [values]}
    return Case(x, y, options | {"intercept": True, "basis": lambda x: x}, optimum)


def barrier(**size):
    """Poisson counts whose mean is f itself."""
    x = line(**size)[0]
    y = 1.0 + np.random.default_rng(0).poisson(5 + 4 * np.sin(3 * x))

    def optimum(Q):
        norm2, f = variables((x, 0))
        return solve(cp.sum(f - cp.multiply(y, cp.log(f))) / len(x) + Q(norm2))

    return Case(x, y, {"loss": lambda y, f: f - y * jnp.log(f)}, optimum)


def wall(**size):
    x, noise, _ = line(**size)
    y = 1 + np.sin(3 * x) + 0.3 * noise

    def optimum(Q):
        norm2, f = variables((x, 0))
        return solve(cp.sum_squares(y - f) / len(x) + Q(norm2), [f >= 0.5])

    return Case(x, y, {"loss": lambda y, f: jnp.where(f >= 0.5, (y - f) ** 2, jnp.inf)}, optimum)


def precision(**size):
    """A normal likelihood in its natural parameters: a barrier that ties two outputs."""
    x, noise, _ = line(**size)
    y = np.sin(3 * x) + 0.3 * noise

    def optimum(Q):
        norm2, f = variables((x, 0), outputs=(2,))
        return solve(
            cp.sum(cp.square(cp.multiply(y, f[:, 1]) - f[:, 0]) / 2 - cp.log(f[:, 1])) / len(x) + Q(norm2)
        )

    return Case(
        x, y, {"loss": lambda y, f: (y * f[1] - f[0]) ** 2 / 2 - jnp.log(f[1]), "outputs": 2}, optimum
    )


def ranking(**size):
    """A loss on every pair of rows."""
    x, noise, _ = line(**size)
    y = np.sin(3 * x) + 0.3 * noise

    def optimum(Q):
        (norm2, f), (i, j) = variables((x, 0)), np.nonzero(y[:, None] > y[None])
        return solve(cp.sum(cp.logistic(f[j] - f[i])) / len(x) ** 2 + Q(norm2))

    loss = lambda y, f: jnp.mean((y[:, None] > y[None]) * jnp.logaddexp(0, f[None] - f[:, None]))
    return Case(x, y, {"loss": rk.losses.Coupled(loss)}, optimum)


def survival(**size):
    """Cox's likelihood with tied times, under a constraint."""
    x, noise, grid = line(**size)
    time, event = np.ceil(4 * np.exp(-x - np.sin(6 * x) + noise)), np.arange(len(x)) % 4 > 0

    def optimum(Q):
        norm2, f, g = variables((x, 0), (grid, 1))
        total = sum(cp.log_sum_exp(f[time >= time[i]]) - f[i] for i in np.flatnonzero(event))
        return solve(total / len(x) + Q(norm2), [g >= 0])

    options = {"loss": rk.losses.Cox(), "constraints": [at_its_points(rk.constraints.Increasing(grid))]}
    return Case(x, {"time": time, "event": event}, options, optimum)


CASES = {
    case.__name__: case
    for case in (
        *(monotone, convex, bounded, pairwise, multiclass, distance, interval_means, with_basis),
        *(quantiles, slopes_and_values, barrier, wall, precision, ranking, survival),
    )
}
