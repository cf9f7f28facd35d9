"""The top eigenpairs of a matrix too large to store, and classification of strings and graphs."""

import time
from collections.abc import Sequence

import numpy as np
from sklearn.model_selection import StratifiedKFold

import jaxrkhs as rk

from . import datasets
from .harness import PeakMemory, Row, arguments, jax_memory, report, timed


def eigenpairs(n: int = 50_000, rank: int = 20) -> Row:
    """RBF on standard normal points in three dimensions. The residual is computed afresh, in float64."""
    X = np.random.default_rng(0).normal(size=(n, 3)).astype(np.float32)
    with PeakMemory(jax_memory()) as memory:
        seconds, m = timed(lambda: rk.mercer(rk.RBF(1.0), rk.measures.Empirical(X), rank))
    values, psi = np.asarray(m.eigenvalues, float), np.asarray(m.eigenfunctions(X), float)
    K = np.exp(-0.5 * np.sum((X[:200, None].astype(float) - X[None]) ** 2, 2))
    residual = np.linalg.norm(K @ psi / n / values - psi[:200], axis=0) / np.linalg.norm(psi[:200], axis=0)
    return {
        "task": f"top {rank} eigenpairs, n={n}",
        "run_s": seconds,
        "megabytes": memory.megabytes,
        "residual": float(residual.max()),
        "orthogonality": float(np.abs(psi.T @ psi / n - np.eye(rank)).max()),
    }


def mutag(repeats: int = 10) -> Row:
    """A support vector machine, in repeats × 10 folds, with 3 rounds and C = 1. Some folds need float64."""
    (graphs, y), scores, start = datasets.mutag(), [], time.perf_counter()
    for seed in range(repeats):
        right = np.zeros(len(y))
        for _, test in StratifiedKFold(10, shuffle=True, random_state=seed).split(y, y):
            weights = ~np.isin(np.arange(len(y)), test)  # A weight of 0 drops a row, and keeps the shapes.
            options = {"penalty": 0.5 / weights.sum(), "weights": weights, "intercept": True}
            sol = rk.fit(rk.WeisfeilerLehman(3), graphs, y, loss=rk.losses.Hinge(), progress=False, **options)
            right[test] = np.sign(np.asarray(sol(graphs))[test]) == y[test]
        scores.append(100 * right.mean())
    seconds = time.perf_counter() - start
    return {
        "task": "MUTAG",
        "run_s": seconds,
        "accuracy": float(np.mean(scores)),
        "sd": float(np.std(scores)),
    }


def splice() -> Row:
    """Softmax regression on the three classes, in 5 folds, with degree 3 and C = 1."""
    (strings, y), start = datasets.splice(), time.perf_counter()
    right, loss = np.zeros(len(y)), rk.losses.Softmax()
    for train, test in StratifiedKFold(5, shuffle=True, random_state=0).split(y, y):
        options = {"penalty": 0.5 / len(train), "outputs": 3, "intercept": True, "progress": False}
        sol = rk.fit(rk.WeightedDegree(3), strings[train], y[train], loss=loss, **options)
        right[test] = np.argmax(sol(strings[test]), 1) == y[test]
    return {"task": "splice", "run_s": time.perf_counter() - start, "accuracy": float(100 * right.mean())}


def main(argv: Sequence[str] | None = None) -> None:
    tasks = {"eigenpairs": eigenpairs, "mutag": mutag, "splice": splice}
    parser = arguments(__doc__)
    parser.add_argument("--tasks", nargs="+", choices=list(tasks), default=list(tasks))
    options = parser.parse_args(argv)
    rows = [{"method": "jaxrkhs"} | tasks[name]() for name in options.tasks]
    report("space", rows, options.out, lambda row: row["task"])


if __name__ == "__main__":
    main()
