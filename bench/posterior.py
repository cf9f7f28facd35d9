"""The time, memory and accuracy of a large posterior's `.std`, beside a Cholesky factor in float64."""

import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor

import jax.numpy as jnp
import numpy as np
import scipy.linalg
from scipy.special import expit
from sklearn.metrics.pairwise import rbf_kernel

import jaxrkhs as rk

from . import datasets
from .harness import Compilation, PeakMemory, Row, arguments, jax_memory, report, timed

LENGTHSCALE = 1.5
LOSSES = {"squared": lambda y, f: (y - f) ** 2, "logistic": lambda y, f: jnp.logaddexp(0, -y * f)}


def exactly(X: np.ndarray, new: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """The variances of a Gaussian process with the kernel as its prior."""
    K, k = (rbf_kernel(X.astype(float), own, 0.5 / LENGTHSCALE**2) for own in (None, new.astype(float)))
    K[np.diag_indices_from(K)] += noise
    L = scipy.linalg.cholesky(K.T, lower=True, overwrite_a=True, check_finite=False)
    return 1 - np.sum(scipy.linalg.solve_triangular(L, k, lower=True, check_finite=False) ** 2, 0)


def measure(loss: str, n: int, queries: int, lam: float, centers: int | None) -> Row:
    name, (X, y, new, _) = datasets.load_or_invent("kin40k", n)
    y, new, clock = (
        y if loss == "squared" else np.where(y > np.median(y), 1, -1),
        new[:queries],
        Compilation(),
    )
    options = {"loss": LOSSES[loss], "penalty": lam, "centers": centers, "memory": 2**29, "progress": False}
    fit_s, post = timed(lambda: rk.posterior(rk.RBF(LENGTHSCALE), X, y, **options))
    with PeakMemory(jax_memory()) as memory:
        run_s, std = timed(lambda: post.std(new))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    row = {"data": name, "loss": loss, "n": len(X), "method": f"{centers} centres" if centers else "exact"}
    row |= {"posterior_s": fit_s, "run_s": run_s, "compile_s": clock.take(), "std_MB": memory.megabytes}

    f = np.asarray(post.solution(X), float)
    noise = 2 * lam * len(X) / (2 if loss == "squared" else expit(f) * expit(-f))
    peer_s, variance = timed(lambda: exactly(X, new, noise))
    errors = np.asarray(std) / np.sqrt(variance * float(post.dispersion) / (2 * lam * len(X))) - 1
    return row | {
        "process_MB": peak / 1e6,
        "lowest": errors.min(),
        "highest": errors.max(),
        "cholesky_s": peer_s,
    }


def main(argv: list[str] | None = None) -> None:
    parser = arguments(__doc__)
    parser.add_argument("--losses", nargs="+", choices=LOSSES, default=list(LOSSES))
    parser.add_argument("--n", type=int, default=20_000)
    parser.add_argument("--queries", type=int, default=1000)
    parser.add_argument("--lam", type=float, default=1e-6)
    parser.add_argument("--centers", type=int)
    options, rows = parser.parse_args(argv), []
    for loss in options.losses:  # A new process each, whose peak memory is its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rows.append(
                pool.submit(measure, loss, options.n, options.queries, options.lam, options.centers).result()
            )
    report("posterior", rows, options.out, lambda row: row["loss"])


if __name__ == "__main__":
    main()
