"""Check float32 on the device at hand, then time it beside PyTorch. It needs no network and no data.

Each row is printed as it comes. The exit status is 1 if a check fails or a fit does not converge.
"""

import argparse
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any, NamedTuple

# Leave room on a GPU for PyTorch.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np

import jaxrkhs as rk

from . import peers
from .fits import LOSSES, TOL
from .harness import environment, timed

D, LENGTHSCALE = 10, 3.0


class Job(NamedTuple):
    name: str
    ours: Callable[[], Any]
    peer: Callable[[Any], Any] | None  # Of our result, whose accuracy it has to match.


def sample(n: int, loss: str = "squared", d: int = D) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, d))
    y = np.sin(X[:, 0] + X[:, 1]) + 0.5 * X[:, 2] * X[:, 3] + 0.3 * rng.normal(size=n)
    return np.float32(X), np.float32(y if loss in ("squared", "pinball") else np.sign(y))


def checks(n: int) -> Iterator[tuple[str, float, float]]:
    """The name, the error in float32, and what it may be."""
    for d in (4, 100):
        X, v = sample(n, d=d)
        x, kernel = X.astype(float) / d**0.5, rk.RBF(d**0.5)
        K = np.exp(x @ x.T - 0.5 * (x**2).sum(1)[:, None] - 0.5 * (x**2).sum(1))
        yield f"gram, d = {d}", np.abs(np.asarray(rk.gram(kernel, X)) - K).max(), 1e-5
        error = np.abs(np.asarray(rk.gram_matvec(kernel, X, None, v)) - K @ v) / (K @ np.abs(v))
        yield f"K·v, d = {d}", error.max(), 1e-5
    for name, m in (("squared", None), ("hinge", None), ("logistic", n // 8)):
        X, y = sample(n, name)
        options = {"loss": LOSSES[name], "penalty": 0.1 / n, "centers": m and X[:m]}
        sol = rk.fit(rk.RBF(LENGTHSCALE), X, y, **options)
        with jax.enable_x64(True):
            kernel, X = rk.RBF(LENGTHSCALE), X.astype(float)
            best = rk.fit(kernel, X, y, tol=1e-8, **options)
            excess = float(
                rk.objective(kernel, X, y, np.asarray(sol.alpha, float), **options) - best.objective
            )
        yield f"{name} fit's excess, against its gap", excess, float(sol.gap) if sol.converged else math.nan


def jobs(n: int) -> Iterator[Job]:
    torch: Any = None
    if find_spec("torch"):
        from . import torchfits as torch

    for name, d in (("gram", D), ("gram", 784), ("K·v", D), ("K·v", 784)):
        X, v = sample(n, d=d)
        ours, peer = (
            make(X, None, v if name == "K·v" else None, d**0.5) for make in (peers.ours, peers.pytorch)
        )
        yield Job(
            f"{name}, n = {n}, d = {d}", ours.calls[0], peer and (lambda _, call=peer.calls[-1]: call())
        )

    def fit(X: np.ndarray, y: np.ndarray, loss: str, lam: float, **more: Any) -> Callable[[], rk.Solution]:
        options = {"loss": LOSSES[loss], "penalty": lam, "tol": TOL, "progress": False}
        return lambda: rk.fit(rk.RBF(LENGTHSCALE), X, y, **options, **more)

    (X, y), (_, signs), lam = sample(n), sample(n, "hinge"), 0.1 / n
    peer = lambda _: torch.ridge(X, y, LENGTHSCALE, lam)
    yield Job(f"ridge, n = {n}", fit(X, y, "squared", lam), torch and peer)
    peer = lambda _: torch.hinge(X, signs, LENGTHSCALE, lam, TOL)
    yield Job(f"hinge, n = {n}", fit(X, signs, "hinge", lam), torch and peer)

    (many, labels), m = sample(8 * n, "logistic"), n // 16
    ours = fit(many, labels, "logistic", lam, centers=many[:m])
    peer = lambda sol: torch.logistic(many, labels, many[:m], LENGTHSCALE, lam, float(sol.objective) * 1.0001)
    yield Job(f"logistic, n = {8 * n}, {m} centres", ours, torch and peer)

    few, targets = sample(n // 8)
    options = {"loss": LOSSES["squared"], "penalty": 1e-3, "criterion": "evidence", "progress": False}
    ours = lambda: rk.tune(rk.RBF(np.ones(D)), few, targets, **options)
    peer = lambda sol: torch.evidence(few, targets, 1e-3, float(sol.tuning.score) + 0.1)
    yield Job(f"tune by evidence, n = {len(few)}", ours, torch and peer)


def measure(job: Job) -> tuple[str, bool]:
    """The row, and whether the fit converged."""

    def least(call: Callable[[], Any], warm: bool) -> tuple[float, float, Any]:
        """The seconds of the first call, and of the fastest; and the result, unless it is a matrix."""
        times, result = [], None
        while len(times) < 1 + warm or (len(times) < 5 and sum(times[warm:]) < 2):
            seconds, result = timed(call)
            times, result = [*times, seconds], None if hasattr(result, "shape") else result
        return times[0], min(times), result

    first, seconds, sol = least(job.ours, True)
    row = f"{job.name}: first {first:.3g} s, then {seconds:.3g} s"
    if sol is not None:
        row += f", value {float(sol.tuning.score if sol.tuning else sol.objective):.6g}"
        row += "" if sol.converged else ", NOT CONVERGED"
    if job.peer:
        _, theirs, value = least(lambda: job.peer(sol), False)
        row += (
            f"; PyTorch {theirs:.3g} s{f', value {value:.6g}' if value else ''}; ratio {theirs / seconds:.2f}"
        )
    return row, sol is None or bool(sol.converged)


def default_size() -> int:
    """On an accelerator, the n at which K takes a sixth of JAX's memory, up to 40,960."""
    limit = (jax.devices()[0].memory_stats() or {}).get("bytes_limit")
    return min(math.isqrt(limit // 24) // 2048 * 2048, 40_960) or 2048 if limit else 2048


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n", type=int, help="the rows of K; by default from the device's memory")
    parser.add_argument("--minutes", type=float, default=6.5, help="start no row after this long")
    args = parser.parse_args(argv)
    n, end, passed = args.n or default_size(), time.perf_counter() + 60 * args.minutes, True
    say = lambda text: print(text, flush=True)
    say(", ".join(f"{key} {item}" for key, item in environment().items()))
    for name, error, allowed in checks(min(n, 2048)):
        passed &= (within := bool(error <= allowed))
        say(f"{name}: {error:.2g}, {'within' if within else 'FAILED, beyond'} {allowed:.2g}")
    for job in jobs(n):
        row, converged = measure(job) if time.perf_counter() < end else (f"{job.name}: out of time", True)
        passed &= converged
        say(row)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
