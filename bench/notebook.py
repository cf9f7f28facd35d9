"""What a user at a notebook does, one change at a time. Prints each step's seconds as a line of JSON.

It uses only the public interface, so that `bench.waiting` can run it on an earlier version too.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxrkhs as rk


def steps(n: int) -> dict[str, Callable[[], Any]]:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2 * n, 4))
    y = np.sin(2 * X[:, 0]) + 0.5 * X[:, 1] ** 2 + 0.3 * rng.normal(size=2 * n)
    classes = np.digitize(y, np.quantile(y, [1 / 3, 2 / 3]))
    pinball = lambda tau: lambda y, f: jnp.maximum(tau * (y - f), (tau - 1) * (y - f))
    options, kept = {"loss": pinball(0.9), "penalty": 1e-3, "intercept": True, "progress": False}, []

    def fit(rows: int = n, targets: np.ndarray = y, **changes: Any) -> rk.Solution:
        kept.append(rk.fit(rk.RBF(1.5), X[:rows], targets[:rows], **options | changes))
        return kept[-1]

    return {
        "the first fit": fit,
        "the same fit again": fit,
        "five other row counts": lambda: [fit(n + change) for change in (-6, -3, 1, 4, 6)],
        "five other constants": lambda: [fit(loss=pinball(tau)) for tau in (0.1, 0.25, 0.5, 0.75, 0.95)],
        "another lambda": lambda: fit(loss=lambda y, f: jnp.maximum(jnp.abs(y - f) - 0.1, 0)),
        "predictions on twelve sizes": lambda: [
            kept[0](X[-rows:]) for rows in (1, 2, 5, 10, 17, 30, 50, 75, 100, 150, 200, 250)
        ],
        "tune": lambda: rk.tune(rk.RBF(np.ones(4)), X[:n], y[:n], **options),
        "a first softmax fit": lambda: fit(targets=classes, loss=rk.losses.Softmax(), outputs=3),
    }


def main(n: int, count: int) -> None:
    for name, step in list(steps(n).items())[:count]:
        start = time.perf_counter()
        result = jax.block_until_ready(step())
        row = {"step": name, "seconds": time.perf_counter() - start}
        if isinstance(result, rk.Solution):
            row["value"] = float(result.tuning.score if result.tuning else result.objective)
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
