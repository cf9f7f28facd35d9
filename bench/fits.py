"""Time fits of lambda losses on real data, beside scikit-learn's specialised solvers."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.kernel_ridge import KernelRidge
from sklearn.svm import SVC, SVR

import jaxrkhs as rk

from . import datasets
from .harness import Compilation, PeakMemory, Row, arguments, jax_memory, report, timed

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
    peer: Callable[[float, float], Any] | None = None  # Of nλ and gamma.
    centers: int | None = None


ridge = lambda alpha, gamma: KernelRidge(alpha=alpha, kernel="rbf", gamma=gamma)
svc = lambda alpha, gamma: SVC(C=0.5 / alpha, gamma=gamma, cache_size=4000)
svr = lambda alpha, gamma: SVR(C=0.5 / alpha, gamma=gamma, epsilon=0.1, cache_size=4000)
PROBLEMS = {
    "ridge": Problem("kin40k", 15000, "squared", 1.5, 1e-6, peer=ridge),
    "ridge-all": Problem("kin40k", 36000, "squared", 1.5, 1e-6),
    "hinge": Problem("magic", 17000, "hinge", 2.0, 3e-6),
    "svc": Problem("magic", 17000, "hinge", 2.0, 3e-6, True, svc),
    "svc-a9a": Problem("a9a", 32560, "hinge", 10**0.5, 0.5 / 32560, True, svc),
    "logistic": Problem("magic", 17000, "logistic", 2.0, 1e-6),
    "nystrom": Problem("magic", 17000, "logistic", 2.0, 1e-6, centers=2000),
    "svr": Problem("kin40k", 15000, "insensitive", 1.5, 3e-6, True, svr),
}


def judge(problem: Problem, data: datasets.Split, alpha: Any, intercept: Any, predictions: Any) -> Row:
    """The objective in float64, and the accuracy or RMSE on the test rows."""
    alpha, predictions = np.asarray(alpha, float), np.asarray(predictions)
    options = {"loss": LOSSES[problem.loss], "penalty": problem.lam, "intercept": float(intercept)}
    with jax.enable_x64(True) if hasattr(jax, "enable_x64") else jax.experimental.enable_x64():
        value = float(rk.objective(rk.RBF(problem.lengthscale), data.X, data.y, alpha, **options))
    row = {"objective64": f"{value:.7g}"}
    if problem.loss in ("hinge", "logistic"):
        return row | {"accuracy": f"{np.mean(np.sign(predictions) == data.y_test):.4f}"}
    return row | {"rmse": f"{np.sqrt(np.mean((predictions - data.y_test) ** 2)):.4f}"}


def compare(name: str, limit: int | None, clock: Compilation) -> list[Row]:
    problem = PROBLEMS[name]
    data = datasets.load(problem.data, min(problem.n, limit or problem.n))
    n = len(data.X)
    label = {"problem": name, "data": problem.data, "n": n}
    options = {"loss": LOSSES[problem.loss], "penalty": problem.lam, "intercept": problem.intercept}
    fit = lambda: rk.fit(rk.RBF(problem.lengthscale), data.X, data.y, progress=False, **options)
    clock.take()
    with PeakMemory(jax_memory()) as peak:
        fit()
    compile_s = clock.take()
    seconds, sol = timed(fit)
    row = {
        "method": "jaxrkhs",
        "compile_s": compile_s,
        "run_s": seconds,
        "vs_first": 1.0,
        "peak_MB": round(peak.megabytes),
    }
    row |= {"converged": bool(sol.converged), "steps": int(sol.steps), "gap": float(sol.gap)}
    rows = [label | row | judge(problem, data, sol.alpha, sol.intercept, sol(data.X_test))]
    if problem.peer:
        model = problem.peer(n * problem.lam, 0.5 / problem.lengthscale**2)
        with PeakMemory() as peak:
            theirs = timed(lambda: model.fit(data.X, data.y))[0]
        alpha = np.zeros(n)
        alpha[getattr(model, "support_", slice(None))] = model.dual_coef_.ravel()
        intercept = np.sum(getattr(model, "intercept_", 0))
        row = {
            "method": "scikit-learn",
            "run_s": theirs,
            "vs_first": theirs / seconds,
            "peak_MB": round(peak.megabytes),
        }
        rows.append(label | row | judge(problem, data, alpha, intercept, model.predict(data.X_test)))
    return rows


def path(limit: int | None) -> list[Row]:
    """Twenty values of λ at once, beside the slowest of the same fits made singly."""
    X, y, *_ = datasets.load("kin40k", min(10000, limit or 10000))
    lams, options = np.logspace(-6, -1, 20), {"loss": LOSSES["squared"], "progress": False}
    along = lambda lams: rk.path(rk.RBF(1.5), X, y, penalties=lams, **options)
    along(lams[-2:])
    slowest = max(timed(lambda lam=lam: along([lam]))[0] for lam in lams[:3])
    seconds, solutions = timed(lambda: along(lams))
    label = {"problem": "path", "data": "kin40k", "n": len(X)}
    converged = all(sol.converged for sol in solutions)
    return [
        label | {"method": "slowest single fit", "run_s": slowest, "vs_first": 1.0},
        label
        | {"method": "jaxrkhs", "run_s": seconds, "vs_first": seconds / slowest, "converged": converged},
    ]


def latency(clock: Compilation) -> list[Row]:
    """What a notebook user waits for at n = 500. It must come first, while nothing is compiled."""
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(500, 3)), rng.normal(size=500)
    jax.devices()
    calls = {
        "first fit": lambda: rk.fit(rk.RBF(1.0), X, y, loss=LOSSES["pinball"], penalty=1e-3),
        "new λ and kernel": lambda: rk.fit(rk.RBF(2.0), X, y, loss=LOSSES["pinball"], penalty=1e-2),
        "new lambda": lambda: rk.fit(rk.RBF(1.0), X, y, loss=LOSSES["insensitive"], penalty=1e-3),
    }
    rows = []
    for name, call in calls.items():
        seconds, compile_s = timed(call)[0], clock.take()
        row = {"problem": name, "data": "normal", "n": 500, "method": "jaxrkhs"}
        rows.append(row | {"compile_s": compile_s, "run_s": seconds - compile_s})
    return rows


def main(argv: list[str] | None = None) -> None:
    parser = arguments(__doc__)
    parser.add_argument("--problems", nargs="*", choices=[*PROBLEMS, "path"], default=[*PROBLEMS, "path"])
    parser.add_argument("--max-rows", type=int, help="use at most this many training rows")
    args = parser.parse_args(argv)
    if args.problems and not datasets.FOLDER.is_dir():
        parser.error(f"no data in {datasets.FOLDER}. Set JAXRKHS_DATA; docs/benchmarks.md gives the format.")
    clock = Compilation()
    rows = latency(clock)
    for name in args.problems:
        print(name, file=sys.stderr)
        rows += path(args.max_rows) if name == "path" else compare(name, args.max_rows, clock)
    report("fits", rows, args.out, lambda row: f"{row['problem']}, n={row['n']}")


if __name__ == "__main__":
    main()
