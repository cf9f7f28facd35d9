"""Time fits that never store their matrix. Each runs in a new process, whose peak memory is reported."""

import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np

import jaxrkhs as rk

from . import datasets
from .fits import LOSSES, TOL
from .harness import Compilation, Row, arguments, report, timed

MEMORY = 2**30


def synthetic(n: int, loss: str) -> datasets.Split:
    """A smooth function of 10 normal features, with noise of standard deviation ½."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n + 10_000, 10), np.float32)
    y = np.sin(X[:, 0] + X[:, 1]) + X[:, 2] * X[:, 3] / 2 + rng.standard_normal(len(X), np.float32) / 2
    y = np.sign(y) if loss == "logistic" else y
    return datasets.Split(X[:n], y[:n], X[n:], y[n:])


def measure(loss: str, n: int | None, centers: int | None, memory: int | None) -> Row:
    data, lengthscale = (synthetic(n, loss), 3.0) if n else (datasets.load("kin40k"), 1.5)
    options = {"loss": LOSSES[loss], "penalty": 1e-6, "intercept": bool(n), "tol": TOL, "progress": False}
    clock = Compilation()
    seconds, sol = timed(
        lambda: rk.fit(rk.RBF(lengthscale), data.X, data.y, centers=centers, memory=memory, **options)
    )
    compile_s, f = clock.take(), np.asarray(sol(data.X_test))
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", resident)
    test = {
        "squared": lambda: f"RMSE {np.sqrt(np.mean((f - data.y_test) ** 2)):.4f}",
        "logistic": lambda: f"accuracy {np.mean(np.sign(f) == data.y_test):.4f}",
        "pinball": lambda: f"coverage {np.mean(data.y_test <= f):.4f}",
    }[loss]()
    row = {"loss": loss, "n": len(data.X), "centers": centers, "method": "streamed" if memory else "stored"}
    row |= {"compile_s": compile_s, "run_s": seconds - compile_s, "peak_MB": round(peak / 1e6), "test": test}
    return row | {
        "converged": bool(sol.converged),
        "steps": int(sol.steps),
        "gap/J": float(sol.gap / sol.objective),
    }


def main(argv: list[str] | None = None) -> None:
    parser, tasks = arguments(__doc__), ["ridge", "logistic", "pinball"]
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=tasks)
    parser.add_argument("--n", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--centers", type=int, default=2000)
    args = parser.parse_args(argv)
    runs = [(loss, n, args.centers, MEMORY) for loss in args.tasks if loss != "ridge" for n in args.n]
    if "ridge" in args.tasks:
        datasets.require(parser)
        runs += [("squared", None, None, memory) for memory in (None, MEMORY)]
    rows = []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for run in runs:
            rows.append(pool.submit(measure, *run).result())
            print(rows[-1], file=sys.stderr)
    report("scale", rows, args.out, lambda row: f"{row['loss']}, n={row['n']}")


if __name__ == "__main__":
    main()
