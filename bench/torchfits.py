"""RBF fits as a PyTorch user would write them, each with the method that is usual for its loss.

Each takes float32 NumPy arrays, and returns the objective that it reached.
"""

import math
import time
from collections.abc import Callable

import jax
import numpy as np
import torch

DEVICE = "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"
PATIENCE = 15  # Seconds, after which an iterative method gives up.


def _tensors(*arrays: np.ndarray) -> list[torch.Tensor]:
    torch.cuda.empty_cache()
    return [torch.from_numpy(array).to(DEVICE) for array in arrays]


def _rbf(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.addmm(-0.5 * (b * b).sum(1)[None], a, b.T).add_(-0.5 * (a * a).sum(1)[:, None]).exp_()


def ridge(X: np.ndarray, y: np.ndarray, lengthscale: float, lam: float) -> float:
    """By a Cholesky factor."""
    x, t = _tensors(X / lengthscale, y)
    K = _rbf(x, x)
    K.diagonal().add_(len(x) * lam)
    return float(lam * t @ torch.cholesky_solve(t[:, None], torch.linalg.cholesky_ex(K).L)[:, 0])


def hinge(X: np.ndarray, y: np.ndarray, lengthscale: float, lam: float, tol: float) -> float:
    """By accelerated projected gradients on the dual, to a relative gap of `tol`."""
    x, t = _tensors(X / lengthscale, y)
    K, C, end = _rbf(x, x), 0.5 / (len(x) * lam), time.perf_counter() + PATIENCE
    a = ahead = torch.zeros_like(t)
    step, k = 1 / K.sum(1), 0
    while True:
        for _ in range(20):
            new = (ahead + step * (1 - t * (K @ (t * ahead)))).clamp_(0, C)
            a, ahead, k = new, new + k / (k + 3) * (new - a), k + 1
        margin = t * (K @ (t * a))
        cost = lam * a @ margin
        primal, dual = float((1 - margin).clamp_(min=0).mean() + cost), float(2 * lam * a.sum() - cost)
        if primal - dual <= tol * primal or time.perf_counter() > end:
            return primal


def logistic(
    X: np.ndarray, y: np.ndarray, Z: np.ndarray, lengthscale: float, lam: float, goal: float
) -> float:
    """By L-BFGS on Nyström features, until the objective is down to `goal`."""
    x, t, z = _tensors(X / lengthscale, y, Z / lengthscale)
    values, vectors = torch.linalg.eigh(_rbf(z.double(), z.double()))
    features = _rbf(x, z) @ (vectors / values.clamp(min=1e-6).sqrt()).float()
    w = torch.zeros(len(z), device=DEVICE, requires_grad=True)
    objective = lambda: torch.nn.functional.softplus(-t * (features @ w)).mean() + lam * w @ w
    return _minimise(objective, w, goal)


def evidence(X: np.ndarray, y: np.ndarray, lam: float, goal: float) -> float:
    """A lengthscale for each column and λ, by L-BFGS on the evidence, until its score is down to `goal`."""
    (x, t), (n, d) = _tensors(X, y), X.shape
    theta = torch.tensor([0.0] * d + [math.log(lam)], device=DEVICE, requires_grad=True)

    def score() -> torch.Tensor:
        scaled = x / theta[:d].exp()
        K = _rbf(scaled, scaled) + n * theta[d].exp() * torch.eye(n, device=DEVICE)
        lower = torch.linalg.cholesky_ex(K).L
        variance = t @ torch.cholesky_solve(t[:, None], lower)[:, 0] / n
        return n / 2 * (torch.log(2 * math.pi * variance) + 1) + lower.diagonal().log().sum()

    return _minimise(score, theta, goal)


def _minimise(objective: Callable[[], torch.Tensor], start: torch.Tensor, goal: float) -> float:
    lbfgs = torch.optim.LBFGS([start], max_iter=5, max_eval=25, line_search_fn="strong_wolfe")
    values, end = [math.inf], time.perf_counter() + PATIENCE

    def closure() -> torch.Tensor:
        lbfgs.zero_grad()
        (value := objective()).backward()
        values.append(value.item())
        return value

    while (lowest := min(values)) > goal and time.perf_counter() < end:
        lbfgs.step(closure)
        if min(values) == lowest:
            break
    return min(values)
