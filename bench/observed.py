"""Time a fit to values and gradients beside a dense Cholesky solve, and Cox's loss beside the logistic."""

import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

import jaxrkhs as rk

from .harness import Compilation, PeakMemory, Row, arguments, jax_memory, report, timed

LENGTHSCALE, LAM, SURVIVAL_LAM = 3.0, 1e-5, 1e-5


def field(n: int, d: int) -> tuple[np.ndarray, np.ndarray]:
    """Points, and the value and the gradient of a sum of waves at each."""
    rng = np.random.default_rng(0)
    X, W = rng.normal(size=(n, d)), rng.normal(size=(d, 8)) / 2
    y = np.column_stack([np.sin(X @ W).sum(1), np.cos(X @ W) @ W.T])
    return X.astype("f"), (y + 0.05 * rng.normal(size=y.shape)).astype("f")


def blocks(A: np.ndarray, B: np.ndarray) -> np.ndarray:
    """K between the value and the gradient at each row of A and those at each of B, by hand."""
    u, q = (A[:, None] - B[None]) / LENGTHSCALE**2, A.shape[1] + 1
    k = np.exp(-0.5 * LENGTHSCALE**2 * np.sum(u * u, 2))
    left, right = (np.concatenate([np.ones_like(u[..., :1]), v], 2) for v in (-u, u))
    K = (k[..., None] * left).transpose(0, 2, 1)[..., None] * right[:, None]
    for i in range(1, q):
        K[:, i, :, i] += k / LENGTHSCALE**2
    return K.reshape(len(A) * q, -1)


def dense(X: np.ndarray, y: np.ndarray) -> np.ndarray:
    K, q = np.empty((y.size, y.size), y.dtype), y.shape[1]
    for start in range(0, len(X), 16):
        K[start * q : (start + 16) * q] = blocks(X[start : start + 16], X)
    K[np.diag_indices_from(K)] += len(X) * LAM
    factor = scipy.linalg.cho_factor(K.T, overwrite_a=True, check_finite=False)
    return scipy.linalg.cho_solve(factor, y.ravel(), check_finite=False)


def objective64(X: np.ndarray, y: np.ndarray, alpha: Any) -> float:
    X, alpha = X.astype(float), np.asarray(alpha, float)
    Ka = np.concatenate([blocks(X[start : start + 16], X) @ alpha for start in range(0, len(X), 16)])
    return float(np.sum((y.ravel() - Ka) ** 2) / len(X) + LAM * alpha @ Ka)


def race(task: str, calls: dict[str, Callable[[], Any]], repeats: int) -> list[tuple[Row, Any]]:
    """The first call is the peer. They take turns, and the median counts."""
    clock, runs = Compilation(), {name: list[Any]() for name in calls}
    for _ in range(repeats):
        for name, call in calls.items():
            clock.take()
            with PeakMemory(jax_memory() if name.startswith("jaxrkhs") else None) as peak:
                seconds, result = timed(call)
            runs[name].append((seconds - (waited := clock.take()), waited, peak.megabytes, result))
    found = []
    for name, own in runs.items():
        seconds, waits, peaks, results = zip(*own, strict=True)
        row = {"task": task, "method": name, "run_s": statistics.median(seconds), "compile_s": waits[0]}
        found.append((row | {"peak_MB": max(peaks)}, results[-1]))
    return [(row | {"ratio": found[0][0]["run_s"] / row["run_s"]}, result) for row, result in found]


def gradients(n: int, d: int, repeats: int) -> list[Row]:
    X, y = field(n, d)
    options = {"loss": lambda y, f: jnp.sum((y - f) ** 2), "penalty": LAM, "progress": False}
    ours = lambda: rk.fit(
        rk.RBF(LENGTHSCALE), X, y, observe=lambda f, x: jnp.append(f(x), jax.grad(f)(x)), **options
    )
    found = race("gradients", {"Cholesky": lambda: dense(X, y), "jaxrkhs": ours}, repeats)
    judged = lambda result: {"objective64": f"{objective64(X, y, getattr(result, 'alpha', result)):.8g}"}
    return [row | judged(result) | certificate(result) for row, result in found]


def survival(n: int, d: int, repeats: int) -> list[Row]:
    X, y = field(n, d)
    rng, risk = np.random.default_rng(1), y[:, 0] / 2
    end, censoring = rng.exponential(np.exp(-risk)), rng.exponential(2, n)
    times = {"time": np.ceil(365 * np.minimum(end, censoring)), "event": end < censoring}
    labels = np.where(rng.random(n) < 1 / (1 + np.exp(-risk)), 1, -1)
    fit = lambda y, loss: rk.fit(rk.RBF(LENGTHSCALE), X, y, loss=loss, penalty=SURVIVAL_LAM, progress=False)
    calls = {
        "jaxrkhs, logistic": lambda: fit(labels, rk.losses.Logistic()),
        "jaxrkhs, Cox": lambda: fit(times, rk.losses.Cox()),
    }
    return [row | certificate(sol) for row, sol in race("survival", calls, repeats)]


def certificate(result: Any) -> Row:
    if not isinstance(result, rk.Solution):
        return {}
    return {"gap": float(result.gap), "steps": int(result.steps), "converged": bool(result.converged)}


def main(argv: list[str] | None = None) -> None:
    parser = arguments(__doc__)
    parser.add_argument(
        "--tasks", nargs="+", choices=["gradients", "survival"], default=["gradients", "survival"]
    )
    parser.add_argument("--n", type=int, help="rows; by default 2,000 for gradients and 20,000 for survival")
    parser.add_argument("--d", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args(argv)
    tasks = {"gradients": (gradients, 2000), "survival": (survival, 20000)}
    rows = [
        row
        for task, n in map(tasks.get, options.tasks)
        for row in task(options.n or n, options.d, options.repeats)
    ]
    report("observed", rows, options.out, lambda row: row["task"])


if __name__ == "__main__":
    main()
