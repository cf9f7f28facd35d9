"""The coverage and the width of conformal prediction over many draws with heavy-tailed, uneven noise."""

import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxrkhs as rk

from .harness import Row, arguments, report

TEST_ROWS = 1000
QUANTILES = np.array([0.05, 0.95])
TASKS: dict[str, Row] = {
    "squared": {"loss": lambda y, f: (y - f) ** 2},
    "absolute": {"loss": lambda y, f: jnp.abs(y - f)},
    "two quantiles": {
        "loss": lambda y, f: jnp.sum(jnp.maximum(QUANTILES * (y - f), (QUANTILES - 1) * (y - f))),
        "outputs": 2,
    },
    "softmax": {"loss": lambda y, f: jax.nn.logsumexp(f) - f[y], "outputs": 3},
}


def draw(rng: np.random.Generator, n: int, classes: bool) -> tuple[np.ndarray, np.ndarray]:
    """A sine with Student's t₃ noise, whose scale grows from 0.05 to 1.05. Classes are three ranges of y."""
    x = rng.uniform(0, 5, n)
    y = np.sin(2 * x) + (0.05 + (x / 5) ** 2) * rng.standard_t(3, n)
    return x, np.digitize(y, [-0.5, 0.5]) if classes else y


def trial(task: str, n: int, level: float, seed: int) -> tuple[Any, Any]:
    """The coverage, and the mean width of the intervals or size of the sets."""
    x, y = draw(np.random.default_rng(seed), n + TEST_ROWS, classes := task == "softmax")
    options = {"penalty": 1e-3, "level": level, "intercept": True, "key": seed, "progress": False}
    bars, x, y = rk.conformal(rk.RBF(0.7), x[:n], y[:n], **options, **TASKS[task]), x[n:], y[n:]
    if classes:
        sets = np.asarray(bars.sets(x))
        return sets[np.arange(len(y)), y].mean(), sets.sum(1).mean()
    low, high = np.asarray(bars.interval(x))
    return np.mean((low <= y) & (y <= high)), np.mean(high - low)


def simulate(task: str, n: int, level: float, draws: int) -> Row:
    start = time.perf_counter()
    coverage, width = np.array([trial(task, n, level, seed) for seed in range(draws)], float).T
    row = {"method": task, "n": n, "draws": draws, "coverage": f"{coverage.mean():.4f}"}
    row |= {"its_error": coverage.std() / np.sqrt(draws), "least": coverage.min(), "width": width.mean()}
    return row | {"run_s": time.perf_counter() - start}


def main(argv: list[str] | None = None) -> None:
    parser = arguments(__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--n", type=int, default=200)
    parser.add_argument("--level", type=float, default=0.9)
    parser.add_argument("--draws", type=int, default=200)
    options = parser.parse_args(argv)
    rows = [simulate(task, options.n, options.level, options.draws) for task in options.tasks]
    report("coverage", rows, options.out, lambda row: f"n = {row['n']}", "width")


if __name__ == "__main__":
    main()
