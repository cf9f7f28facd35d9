"""Seeded convex problems of the kinds that strain a certificate, and their objective in extended precision.

Nothing here calls jaxrkhs to compute: each kernel, loss and penalty has its own formula.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import cvxpy as cp
import jax.numpy as jnp
import numpy as np

import jaxrkhs as rk

Long = np.longdouble


class Loss(NamedTuple):
    """A loss of the residual, of the margin or of a log-mean. `u` is the unit of y."""

    kind: str
    formula: Callable[..., Any]  # Of a namespace, y, f and u.
    convex: Callable[..., Any]  # In cvxpy, of y and f, for u = 1.
    power: int = 0  # The loss is in units of u to this power.


def _huber(xp: Any, y: Any, f: Any, u: float) -> Any:
    return xp.where(abs(y - f) <= u, (y - f) ** 2 / 2, u * (abs(y - f) - u / 2))


LOSSES = {
    "squared": Loss("real", lambda xp, y, f, u: (y - f) ** 2, lambda y, f: (y - f) ** 2, 2),
    "absolute": Loss("real", lambda xp, y, f, u: abs(y - f), lambda y, f: cp.abs(y - f), 1),
    "huber": Loss("real", _huber, lambda y, f: cp.huber(y - f) / 2, 2),
    "pinball": Loss(
        "real",
        lambda xp, y, f, u: xp.maximum(0.75 * (y - f), 0.25 * (f - y)),
        lambda y, f: cp.maximum(0.75 * (y - f), 0.25 * (f - y)),
        1,
    ),
    "expectile": Loss(
        "real",
        lambda xp, y, f, u: xp.where(y > f, 0.875, 0.125) * (y - f) ** 2,
        lambda y, f: 0.875 * cp.pos(y - f) ** 2 + 0.125 * cp.pos(f - y) ** 2,
        2,
    ),
    "tube": Loss(
        "real",
        lambda xp, y, f, u: xp.maximum(abs(y - f) - u / 8, 0),
        lambda y, f: cp.pos(cp.abs(y - f) - 1 / 8),
        1,
    ),
    "hinge": Loss(
        "label", lambda xp, y, f, u: xp.maximum(1 - y * f, 0), lambda y, f: cp.pos(1 - cp.multiply(y, f))
    ),
    "squared hinge": Loss(
        "label",
        lambda xp, y, f, u: xp.maximum(1 - y * f, 0) ** 2,
        lambda y, f: cp.pos(1 - cp.multiply(y, f)) ** 2,
    ),
    "logistic": Loss(
        "label", lambda xp, y, f, u: xp.logaddexp(0, -y * f), lambda y, f: cp.logistic(-cp.multiply(y, f))
    ),
    "poisson": Loss(
        "count", lambda xp, y, f, u: xp.exp(f) - y * f, lambda y, f: cp.exp(f) - cp.multiply(y, f)
    ),
}

# Of r = ‖(x − z) / lengthscale‖.
PROFILES: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "rbf": (rk.RBF, lambda r: np.exp(-(r**2) / 2)),
    "matern 1/2": (lambda scale: rk.Matern(scale, 0.5), lambda r: np.exp(-r)),
    "matern 3/2": (rk.Matern, lambda r: (1 + np.sqrt(Long(3)) * r) * np.exp(-np.sqrt(Long(3)) * r)),
    "rational quadratic": (rk.RationalQuadratic, lambda r: 1 / (1 + r**2 / 2)),
}
DEGREES = {"linear": 1, "quadratic": 2}
PENALTIES = ("ridge", "norm", "ball", "cubic")


class Problem(NamedTuple):
    seed: int
    loss: str
    kernel: str
    penalty: str
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    intercept: bool
    lengthscale: float
    strength: float  # The penalty's coefficient, or the ball's radius.
    unit: float
    offset: float

    def fit(self, **options: Any) -> rk.Solution:
        formula, c, u = LOSSES[self.loss].formula, self.strength, self.unit
        kernels = {"linear": rk.Linear(), "quadratic": rk.Polynomial(2)}
        kernel = kernels.get(self.kernel) or PROFILES[self.kernel][0](self.lengthscale)
        penalties = {"ridge": c, "norm": rk.penalties.Norm(c), "ball": rk.penalties.Ball(c)}
        options |= {"penalty": penalties.get(self.penalty, lambda r: c * r**3), "weights": self.weights}
        loss = lambda y, f: formula(jnp, y, f, u)
        return rk.fit(kernel, self.X, self.y, loss=loss, intercept=self.intercept, **options)

    def features(self) -> np.ndarray:
        """Of a kernel in `DEGREES`."""
        X = self.X.astype(Long)
        if self.kernel == "linear":
            return X
        X = np.column_stack([X, np.ones(len(X))])
        pairs = itertools.combinations_with_replacement(range(X.shape[1]), 2)
        return np.column_stack([X[:, i] * X[:, j] * np.sqrt(Long(1 + (i != j))) for i, j in pairs])

    def gram(self) -> np.ndarray:
        """Of a kernel in `PROFILES`."""
        X = self.X.astype(Long)
        return PROFILES[self.kernel][1](np.sqrt(np.sum((X[:, None] - X) ** 2, 2)) / self.lengthscale)

    def expand(self, alpha: Any) -> tuple[np.ndarray, Any]:
        """The values and the norm of Σ α_j k(x_j, ·)."""
        alpha = np.asarray(alpha).astype(Long)
        if self.kernel in DEGREES:
            return self.combine(alpha @ self.features())
        values = self.gram() @ alpha
        return values, np.sqrt(max(alpha @ values, 0))

    def combine(self, w: np.ndarray) -> tuple[np.ndarray, Any]:
        """The values and the norm of the function with these weights on the features."""
        return self.features() @ w, np.sqrt(w @ w)

    def mean_loss(self, predictions: Any) -> Any:
        values = LOSSES[self.loss].formula(np, self.y.astype(Long), predictions, Long(self.unit))
        return np.sum(self.weights * np.where(self.weights > 0, values, 0)) / np.sum(self.weights, dtype=Long)

    def objective(self, predictions: Any, norm: Any) -> Any:
        if self.penalty == "ball":
            return self.mean_loss(predictions) if norm <= self.strength else np.inf
        return self.mean_loss(predictions) + self.strength * norm ** POWERS[self.penalty]

    def floor(self) -> Any:
        """The mean of inf ℓ_i."""
        counts = LOSSES[self.loss].kind == "count"
        return self.mean_loss(np.log(np.maximum(self.y.astype(Long), 1e-300))) if counts else 0

    def start(self) -> Any:
        """The mean loss of f = 0, with the best intercept."""
        reach = np.abs(self.y).max() if LOSSES[self.loss].kind == "real" else 30
        low, high = np.array([-reach, reach], Long) * self.intercept
        for _ in range(120 * self.intercept):
            a, b = low + (high - low) / 3, high - (high - low) / 3
            low, high = (low, b) if self.mean_loss(a) < self.mean_loss(b) else (a, high)
        return self.mean_loss(low)


POWERS = {"ridge": 2, "norm": 1, "cubic": 3}


def draw(seed: int) -> Problem:
    """X and the parameters are exact in float32. Half of the time y is not, as when it comes from a file."""
    rng = np.random.default_rng(seed)
    chance, decades = lambda p: rng.random() < p, lambda low, high: 10 ** rng.uniform(low, high)
    single = lambda value: np.float32(value).astype(float)
    loss, kernel = rng.choice(list(LOSSES)), rng.choice([*PROFILES, *DEGREES])
    penalty, kind = rng.choice(PENALTIES, p=[0.7, 0.1, 0.1, 0.1]), LOSSES[loss].kind
    n, d = rng.integers(65, 129) if chance(0.1) else rng.integers(8, 65), rng.choice([1, 2, 5])

    X = rng.uniform(-2, 2, (n, d))
    if chance(0.25):  # Repeated rows.
        X = X[rng.integers(0, n // 2, n)]
    y = np.sin(2 * X[:, 0]) + X[:, -1] / 3 + decades(-2, 0) * rng.normal(size=n)
    lengthscale = math.sqrt(d) * decades(-0.7, 0.3)
    if chance(0.25):  # Unscaled columns.
        scales = 10 ** rng.uniform(-1, 4, d)
        X, lengthscale = (X + 3 * rng.random(d)) * scales, lengthscale * np.median(scales)

    outliers = (rng.random(n) < 0.08) * chance(0.25)
    intercept, unit, offset = bool(chance(0.6)), 1.0, 0.0
    if kind == "label":
        y = np.where((y > np.median(y)) != outliers, 1.0, -1.0)
        y[:2] = 1, -1
    elif kind == "count":
        y = rng.poisson(np.exp(np.clip(y, -3, 3)) * decades(0, 3) * (1 + 30 * outliers)).astype(float)
        y[0] += 1
    else:
        unit = float(single(decades(-6, 6))) if chance(0.5) else 1.0
        offset = rng.choice([-1, 1]) * decades(1, 6 if intercept else 3) * chance(0.4 if intercept else 0.1)
        y = unit * (offset + y + outliers * rng.normal(size=n) * decades(1, 4))
        y = single(y) if chance(0.5) else y
    weights = np.ones(n)
    if chance(0.3):
        weights = 10 ** rng.uniform(-2, 2, n) * ((rng.random(n) > 0.1) | (np.arange(n) < 2))

    # λ is for y in its own unit. The other penalties have about the same effect at ‖f‖ = 3.
    lam, power = decades(-8, 1), LOSSES[loss].power
    if penalty == "ball":
        strength = unit * min(0.3 * lam**-0.25, 1e3)
    else:
        strength = lam * 3.0 ** (2 - POWERS[penalty]) * unit ** (power - POWERS[penalty])
    # These come last, so that they leave the rest of each seed's problem as it is.
    if chance(0.1):  # A few distinct rows, each with one target.
        rows = np.append([0, 1], rng.integers(0, rng.integers(3, 7), n - 2))
        X, y = X[rows], y[rows]
    if kind == "real" and chance(0.15):  # No noise.
        y = unit * (offset + np.sin(X[:, 0] / np.std(X[:, 0])))
    if kind == "real" and chance(0.15):  # A code for a missing value.
        y[rng.integers(n)] = unit * (offset + rng.choice([-1, 1]) * decades(6, 12))
    numbers = (float(single(lengthscale)), float(single(strength)), unit, offset * unit)
    return Problem(seed, str(loss), str(kernel), str(penalty), single(X), y, weights, intercept, *numbers)


def peer(problem: Problem) -> Any:
    """The objective of cvxpy's model, or inf if it finds none. It solves the problem in well-scaled units."""
    unit, shift, loss = problem.unit, problem.offset * problem.intercept, LOSSES[problem.loss]
    if problem.kernel in DEGREES:
        features = problem.features().astype(float)
        back = np.diag(scales := 1 / np.maximum(np.sqrt(np.mean(features**2, 0)), 1))
        features = features * scales
    else:
        values, vectors = np.linalg.eigh(problem.gram().astype(float))
        vectors, roots = vectors[:, values > 1e-14 * values[-1]], np.sqrt(values[values > 1e-14 * values[-1]])
        features, back, scales = vectors * roots, vectors / roots, np.ones(len(roots))
    live, v, b = problem.weights > 0, cp.Variable(len(scales)), cp.Variable()
    share, w = problem.weights[live] / problem.weights.sum(), cp.multiply(scales, v)
    cost = share @ loss.convex((problem.y[live] - shift) / unit, features[live] @ v + b)
    limits = [] if problem.intercept else [b == 0]
    if problem.penalty == "ball":
        limits.append(cp.norm(w) <= problem.strength / unit)
    else:
        power = POWERS[problem.penalty]
        size = cp.sum_squares(w) if power == 2 else cp.norm(w) ** power
        cost += problem.strength * unit ** (power - loss.power) * size
    try:
        cp.Problem(cp.Minimize(cost), limits).solve(
            "CLARABEL", tol_gap_abs=1e-13, tol_gap_rel=1e-12, tol_feas=1e-12, max_iter=300
        )
    except cp.SolverError:
        return np.inf
    if v.value is None:
        return np.inf
    coefficients = (back @ v.value).astype(Long) * unit
    values, norm = (problem.combine if problem.kernel in DEGREES else problem.expand)(coefficients)
    if problem.penalty == "ball" and norm > problem.strength:
        values, norm = values * (problem.strength / norm), problem.strength
    return problem.objective(values + (Long(b.value) * unit + shift) * problem.intercept, norm)
