"""Time large fits. Each runs in a new process, whose peak memory is reported."""

import itertools
import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import jax
import numpy as np

import jaxrkhs as rk

from . import datasets
from .fits import LOSSES, TOL
from .harness import ROOT, Compilation, Row, arguments, checked_out, report, timed

MEMORY = 2**30


def synthetic(n: int, loss: str) -> datasets.Split:
    """A smooth function of 10 normal features, with noise of standard deviation ½."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n + 10_000, 10), np.float32)
    y = np.sin(X[:, 0] + X[:, 1]) + X[:, 2] * X[:, 3] / 2 + rng.standard_normal(len(X), np.float32) / 2
    y = np.sign(y) if loss == "logistic" else y
    return datasets.Split(X[:n], y[:n], X[n:], y[n:])


def measure(loss: str, n: int | None, centers: int | None, method: str) -> Row:
    """The methods "default" and "stored" have no limit on their memory."""
    source, data = ("synthetic", synthetic(n, loss)) if n else datasets.load_or_invent("kin40k")
    lengthscale, memory = 3.0 if n else 1.5, None if method in ("default", "stored") else MEMORY
    if method == "stored":
        patch("jaxrkhs.operators.design.storing_pays", return_value=True).start()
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
    row = {"loss": loss, "data": source, "n": len(data.X), "centers": centers, "method": method}
    row |= {"compile_s": compile_s, "run_s": seconds - compile_s, "peak_MB": round(peak / 1e6), "test": test}
    return row | {
        "converged": bool(sol.converged),
        "steps": int(sol.steps),
        "gap/J": float(sol.gap / sol.objective),
    }


def in_new_process(package: Path, *run: Any) -> Row:
    """measure(*run), with the jaxrkhs that lies in that folder. A new process inherits `sys.path`."""
    context = multiprocessing.get_context("spawn")
    with patch.object(sys, "path", [str(package), *sys.path]), ProcessPoolExecutor(1, context) as pool:
        print(row := pool.submit(measure, *run).result(), file=sys.stderr)
    return row


def compare(task: tuple[Any, ...], methods: dict[str, Path], repeats: int) -> list[Row]:
    """Each method's median run. Taking turns spreads the machine's drift over all of them."""
    turns = [[in_new_process(methods[name], *task, name) for name in methods] for _ in range(repeats)]
    rows = [sorted(own, key=lambda row: row["run_s"])[repeats // 2] for own in zip(*turns, strict=True)]
    return [row | {"vs_first": row["run_s"] / rows[0]["run_s"]} for row in rows]


def main(argv: list[str] | None = None) -> None:
    parser, tasks = arguments(__doc__), ["ridge", "logistic", "pinball"]
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=tasks)
    parser.add_argument("--n", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--centers", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--before", help="a commit to compare the fits on centres with")
    args, rows = parser.parse_args(argv), []
    with checked_out(args.before) if args.before else nullcontext() as old:
        methods = {"streamed": ROOT} | ({args.before: old} if old else {})
        for loss, n in itertools.product([task for task in args.tasks if task != "ridge"], args.n):
            rows += compare((loss, n, args.centers), methods, args.repeats)
    if "ridge" in args.tasks:
        plans = dict.fromkeys(["default", "stored", "streamed"], ROOT)
        rows += compare(("squared", None, None), plans, args.repeats)
    report("scale", rows, args.out, lambda row: f"{row['loss']}, {row['data']}, n={row['n']}")


if __name__ == "__main__":
    main()
