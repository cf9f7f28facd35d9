"""Time fits of lambda losses on real data, beside the solvers of scikit-learn and, if installed, intelex."""

import functools
import statistics
import sys
import time
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.kernel_approximation import Nystroem
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression

import jaxrkhs as rk

from . import datasets
from .harness import Compilation, PeakMemory, Row, arguments, jax_memory, report, timed

TOL = 1e-3
LOSSES = {
    "squared": lambda y, f: (y - f) ** 2,
    "logistic": lambda y, f: jnp.logaddexp(0, -y * f),
    "hinge": lambda y, f: jnp.maximum(0, 1 - y * f),
    "pinball": lambda y, f: jnp.maximum(0.9 * (y - f), -0.1 * (y - f)),
    "insensitive": lambda y, f: jnp.maximum(jnp.abs(y - f) - 0.1, 0),
}


class Problem(NamedTuple):
    data: str
    n: int
    loss: str
    lengthscale: float
    lam: float
    intercept: bool = False
    peer: Callable[[Any, float, float], Any] | None = None  # Of the library, nλ and gamma.
    centers: int | None = None


class Model(NamedTuple):
    alpha: Any
    intercept: Any
    centers: Any
    predict: Callable[[np.ndarray], Any]


# The modules that have each library's support vector machines.
LIBRARIES = {"scikit-learn": "sklearn.svm", "intelex": "sklearnex.svm"}
ridge = lambda svm, alpha, gamma: KernelRidge(alpha=alpha, kernel="rbf", gamma=gamma)
svc = lambda svm, alpha, gamma: svm.SVC(C=0.5 / alpha, gamma=gamma, cache_size=4000)
svr = lambda svm, alpha, gamma: svm.SVR(C=0.5 / alpha, gamma=gamma, epsilon=0.1, cache_size=4000)
PROBLEMS = {
    "ridge": Problem("kin40k", 15000, "squared", 1.5, 1e-6, peer=ridge),
    "svc": Problem("magic", 17000, "hinge", 2.0, 3e-6, True, svc),
    "svc-a9a": Problem("a9a", 32560, "hinge", 10**0.5, 0.5 / 32560, True, svc),
    "svr": Problem("kin40k", 15000, "insensitive", 1.5, 3e-6, True, svr),
    "logistic": Problem("magic", 17000, "logistic", 2.0, 1e-6),
    "nystrom": Problem("magic", 17000, "logistic", 2.0, 1e-6, centers=2000),
}


def objective64(problem: Problem, data: datasets.Split, model: Model) -> float:
    options = {"loss": LOSSES[problem.loss], "penalty": problem.lam, "intercept": float(model.intercept)}
    alpha, kernel = np.asarray(model.alpha, float), lambda: rk.RBF(problem.lengthscale)
    with jax.enable_x64(True):
        return float(rk.objective(kernel(), data.X, data.y, alpha, centers=model.centers, **options))


def judge(problem: Problem, data: datasets.Split, model: Model) -> Row:
    """The objective in float64, and the accuracy or RMSE on the test rows."""
    row, predictions = (
        {"objective64": f"{objective64(problem, data, model):.7g}"},
        np.asarray(model.predict(data.X_test)),
    )
    if problem.loss in ("hinge", "logistic"):
        return row | {"accuracy": f"{np.mean(np.sign(predictions) == data.y_test):.4f}"}
    return row | {"rmse": f"{np.sqrt(np.mean((predictions - data.y_test) ** 2)):.4f}"}


def exact_peers(problem: Problem, data: datasets.Split, libraries: list[str]) -> dict[str, Any]:
    """intelex has no kernel ridge regression of its own."""
    names = [name for name in libraries if problem.peer is not ridge or name == "scikit-learn"]
    found = {name: LIBRARIES[name] for name in names if find_spec(LIBRARIES[name].partition(".")[0])}
    return {name: functools.partial(exact_peer, problem, data, import_module(found[name])) for name in found}


def exact_peer(problem: Problem, data: datasets.Split, svm: Any) -> Model:
    alpha = np.zeros(n := len(data.X))
    model = problem.peer(svm, n * problem.lam, 0.5 / problem.lengthscale**2).fit(data.X, data.y)
    alpha[getattr(model, "support_", slice(None))] = model.dual_coef_.ravel()
    return Model(alpha, np.sum(getattr(model, "intercept_", 0)), None, model.predict)


def nystroem(problem: Problem, data: datasets.Split) -> Nystroem:
    m = min(problem.centers, len(data.X))
    return Nystroem(gamma=0.5 / problem.lengthscale**2, n_components=m, random_state=0).fit(data.X)


def logistic_regression(alpha: float, **options: Any) -> LogisticRegression:
    """scikit-learn takes `alpha` from version 1.10 on, and `C` = 1 / alpha before."""
    if "alpha" in LogisticRegression().get_params():
        return LogisticRegression(alpha=alpha, **options)
    return LogisticRegression(C=1 / alpha if alpha else np.inf, **options)


def nystroem_peer(
    problem: Problem, data: datasets.Split, solver: str, tol: float, known: Any = None
) -> Model:
    features = known or nystroem(problem, data)
    strength = 2 * len(data.X) * problem.lam
    model = logistic_regression(strength, fit_intercept=False, solver=solver, tol=tol, max_iter=10_000)
    model.fit(features.transform(data.X), data.y)
    alpha = features.normalization_.T.astype(float) @ model.coef_[0]
    return Model(alpha, 0, features.components_, lambda X: model.predict(features.transform(X)))


def matched_peers(problem: Problem, data: datasets.Split, features: Nystroem, ours: Model) -> dict[str, Any]:
    """Each solver at the loosest tolerance that brings its objective within 0.01% of ours."""
    goal, peers = objective64(problem, data, ours) * (1 + 1e-4), {}
    for solver in ("lbfgs", "newton-cg"):
        for tol in 3e-5 * 0.6 ** np.arange(12):
            if objective64(problem, data, nystroem_peer(problem, data, solver, tol, features)) <= goal:
                break
        peers[f"scikit-learn, {solver}"] = functools.partial(nystroem_peer, problem, data, solver, tol)
    return peers


def compare(
    name: str, limit: int | None, repeats: int, libraries: list[str], clock: Compilation
) -> list[Row]:
    problem = PROBLEMS[name]
    source, data = datasets.load_or_invent(problem.data, min(problem.n, limit or problem.n))
    features = nystroem(problem, data) if problem.centers else None
    options = {
        "loss": LOSSES[problem.loss],
        "penalty": problem.lam,
        "intercept": problem.intercept,
        "tol": TOL,
    }
    centers = features and features.components_  # The peer's, so that the objectives are the same function.
    fit = lambda: rk.fit(
        rk.RBF(problem.lengthscale), data.X, data.y, centers=centers, progress=False, **options
    )
    clock.take()
    with PeakMemory(jax_memory()) as peak:
        sol = fit()
    ours = {"compile_s": clock.take(), "peak_MB": round(peak.megabytes), "converged": bool(sol.converged)}
    ours |= {"steps": int(sol.steps), "gap": float(sol.gap)}

    calls, models = {"jaxrkhs": fit}, {"jaxrkhs": Model(sol.alpha, sol.intercept, centers, sol)}
    if features and "scikit-learn" in libraries:
        calls |= matched_peers(problem, data, features, models["jaxrkhs"])
    elif problem.peer:
        calls |= exact_peers(problem, data, libraries)
    # Taking turns spreads the machine's drift over all methods.
    times: dict[str, list[float]] = {method: [] for method in calls}
    for _ in range(repeats):
        for method, call in calls.items():
            time.sleep(0.2)  # For idle threads to stop spinning.
            seconds, result = timed(call)
            times[method].append(seconds)
            models.setdefault(method, result)
    rows = []
    for method, seconds in times.items():
        row = {"problem": name, "data": source, "n": len(data.X), "method": method}
        row |= {
            "run_s": (run := statistics.median(seconds)),
            "vs_first": run / statistics.median(times["jaxrkhs"]),
        }
        rows.append(row | (ours if method == "jaxrkhs" else {}) | judge(problem, data, models[method]))
    return rows


def path(limit: int | None) -> list[Row]:
    """Twenty values of λ at once, beside the slowest of the same fits made singly."""
    source, (X, y, *_) = datasets.load_or_invent("kin40k", min(10000, limit or 10000))
    lams, options = np.logspace(-6, -1, 20), {"loss": LOSSES["squared"], "progress": False}
    along = lambda lams: rk.path(rk.RBF(1.5), X, y, penalties=lams, **options)
    along(lams[-2:])
    slowest = max(timed(lambda lam=lam: along([lam]))[0] for lam in lams[:3])
    seconds, solutions = timed(lambda: along(lams))
    label = {"problem": "path", "data": source, "n": len(X)}
    converged = all(sol.converged for sol in solutions)
    return [
        label | {"method": "slowest single fit", "run_s": slowest, "vs_first": 1.0},
        label
        | {"method": "jaxrkhs", "run_s": seconds, "vs_first": seconds / slowest, "converged": converged},
    ]


def main(argv: list[str] | None = None) -> None:
    parser = arguments(__doc__)
    parser.add_argument("--problems", nargs="+", choices=[*PROBLEMS, "path"], default=[*PROBLEMS, "path"])
    parser.add_argument("--max-rows", type=int, help="use at most this many training rows")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peers", nargs="*", choices=list(LIBRARIES), default=list(LIBRARIES))
    args = parser.parse_args(argv)
    clock, rows = Compilation(), []
    for name in args.problems:
        print(name, file=sys.stderr)
        options = args.max_rows, args.repeats, args.peers, clock
        rows += path(args.max_rows) if name == "path" else compare(name, *options)
    report("fits", rows, args.out, lambda row: f"{row['problem']}, {row['data']}, n={row['n']}")


if __name__ == "__main__":
    main()
