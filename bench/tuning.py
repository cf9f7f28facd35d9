"""The cost of a gradient through a fit, and what `tune` achieves."""

import sys
import warnings
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel
from sklearn.model_selection import KFold

import jaxrkhs as rk

from . import datasets
from .fits import LOSSES
from .harness import Row, arguments, report, timed


def gradient(d: int, loss: str, n: int = 4000) -> list[Row]:
    """A fit and its error on 1,000 more points, with and without the gradient in d lengthscales."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n + 1000, d)).astype(np.float32)
    y = np.sin(X.sum(1) / d**0.5 * 2) + 0.1 * rng.normal(size=len(X))
    fit = lambda k: rk.fit(k, X[:n], y[:n], loss=LOSSES[loss], penalty=1e-5, progress=False)
    both = jax.value_and_grad(lambda k: jnp.mean((fit(k)(X[n:]) - y[n:]) ** 2))
    k = rk.RBF(np.full(d, 0.7 * d**0.5))
    times = np.array([[timed(lambda call=call: call(k))[0] for call in (fit, both)] for _ in range(4)])
    alone, together = np.median(times[1:], 0)
    return [
        {"task": f"gradient, {loss}, d={d}", "method": "jaxrkhs", "run_s": together, "fits": together / alone}
    ]


def relevance(
    seed: int, grid: Sequence[float] = (0.7, 1.0, 1.4, 2.0, 2.8, 4.0, 8.0), n: int = 300, d: int = 8
) -> list[Row]:
    """Two useful inputs of d, under heavy-tailed noise. The grid search may look at the noiseless target."""
    rng = np.random.default_rng(seed)
    X, Z = rng.normal(size=(n, d)), rng.normal(size=(2000, d))
    target = lambda X: np.sin(2 * X[:, 0]) + np.cos(2 * X[:, 1])
    y, options = (
        target(X) + 0.3 * rng.standard_t(2, n),
        {"loss": lambda y, f: jnp.abs(y - f), "progress": False},
    )
    error = lambda sol: float(np.sqrt(np.mean((np.asarray(sol(Z)) - target(Z)) ** 2)))
    lams = np.logspace(-5, -1, 9) * (300 / n)
    paths = (rk.path(rk.RBF(length), X, y, penalties=lams, **options) for length in grid)
    rows, best = [], min(error(sol) for path in paths for sol in path)
    for name in ("cv", "joint"):
        call = lambda name=name: rk.tune(rk.RBF(np.ones(d)), X, y, penalty=1e-2, criterion=name, **options)
        seconds, sol = timed(call)
        found = bool(sol.kernel.lengthscale[:2].max() < sol.kernel.lengthscale[2:].min())
        row = {"task": f"relevance, seed {seed}", "method": name, "run_s": seconds}
        rows.append(row | {"error": error(sol), "grid_error": best, "found": found})
    return rows


def kin40k(n: int | None, subset: int | None) -> list[Row]:
    """Per-feature lengthscales by the evidence. The times include compilation."""
    X, y, X_test, y_test = datasets.load("kin40k", n)
    error = lambda predictions: float(
        np.sqrt(np.mean((np.asarray(predictions) - y_test) ** 2)) / y_test.std()
    )
    options = {"loss": LOSSES["squared"], "penalty": 1e-4, "criterion": "evidence", "subset": subset}
    seconds, sol = timed(lambda: rk.tune(rk.RBF(np.ones(8)), X, y, progress=False, **options))
    label = {"task": f"kin40k, n={len(X)}"}
    rows = [label | {"method": "evidence", "run_s": seconds, "error": error(sol(X_test))}]
    if subset is None:
        peer = GaussianProcessRegressor(ConstantKernel() * RBF(np.ones(8)) + WhiteKernel())
        seconds = timed(lambda: peer.fit(X.astype(float), y))[0]
        rows.append(
            label | {"method": "scikit-learn", "run_s": seconds, "error": error(peer.predict(X_test))}
        )
    return rows


def mcycle(tau: float) -> list[Row]:
    """100 × the pinball loss, by 10-fold cross-validation round the whole of `tune`."""
    X, y, *_ = datasets.load("mcycle")
    y, loss = (y - y.mean()) / y.std(), rk.losses.Pinball(tau)

    def fold(train: np.ndarray, test: np.ndarray) -> float:
        # Weights in place of slices keep one shape, and so one compilation.
        weights = np.isin(np.arange(len(X)), train)
        sol = rk.tune(
            rk.RBF(), X, y, loss=loss, penalty=1e-2, weights=weights, intercept=True, progress=False
        )
        return 100 * float(np.mean(loss(y[test], sol(X[test]))))

    seconds, errors = timed(
        lambda: [fold(*rows) for rows in KFold(10, shuffle=True, random_state=0).split(X)]
    )
    row = {"task": f"mcycle, tau={tau}", "method": "cv", "run_s": seconds}
    return [
        row | {"error": float(np.mean(errors)), "standard_error": float(np.std(errors, ddof=1) / 10**0.5)}
    ]


TASKS = {
    "process": [lambda: kin40k(3000, None)],
    "gradient": [
        lambda d=d, loss=loss: gradient(d, loss) for d in (8, 100) for loss in ("squared", "pinball")
    ],
    "relevance": [lambda seed=seed: relevance(seed) for seed in range(5)],
    "subset": [lambda: kin40k(None, 3000)],
    "mcycle": [lambda tau=tau: mcycle(tau) for tau in (0.1, 0.5, 0.9)],
}


def main(argv: list[str] | None = None) -> None:
    parser = arguments(__doc__)
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    args, rows = parser.parse_args(argv), []
    warnings.simplefilter("always", rk.ConvergenceWarning)
    for run in (run for name in args.tasks for run in TASKS[name]):
        rows += (new := run())
        print(*new, sep="\n", file=sys.stderr)
    report("tuning", rows, args.out, lambda row: row["task"])


if __name__ == "__main__":
    main()
