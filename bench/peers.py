"""The RBF matrix and its product with a vector, by each library that is installed.

Each function takes float32 NumPy arrays, moves them to the device, and returns the call to be timed.
Z is None for the matrix of X with itself, and v is None for the matrix itself.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxrkhs as rk

from .harness import jax_memory

Call = Callable[[], Any]
Maybe = np.ndarray | None


class Peer(NamedTuple):
    name: str
    calls: list[Call]  # Variants of one method, of which the fastest counts.
    memory: Callable[[], int] | None = None


def _with_kernel(name: str, k: rk.Kernel, X: np.ndarray, Z: Maybe, v: Maybe) -> Peer:
    x, z, u = jax.device_put((X, Z, v))
    call = (lambda: rk.gram(k, x, z)) if v is None else (lambda: rk.gram_matvec(k, x, z, u))
    return Peer(name, [call], jax_memory())


def ours(X: np.ndarray, Z: Maybe, v: Maybe, lengthscale: float) -> Peer:
    return _with_kernel("jaxrkhs", rk.RBF(lengthscale), X, Z, v)


def our_lambda(X: np.ndarray, Z: Maybe, v: Maybe, lengthscale: float) -> Peer:
    k = rk.kernel(lambda x, z, scale: jnp.exp(-jnp.sum(((x - z) / scale) ** 2) / 2), scale=lengthscale)
    return _with_kernel("jaxrkhs, lambda", k, X, Z, v)


def nested_vmap(X: np.ndarray, Z: Maybe, v: Maybe, lengthscale: float) -> Peer | None:
    x, z, u = jax.device_put((X, X if Z is None else Z, v))
    if x.size * len(z) > 2e9:  # Some versions of XLA store the whole n × m × d array.
        return None

    @jax.jit
    def build(x: jax.Array, z: jax.Array, u: jax.Array | None) -> jax.Array:
        k = lambda a, b: jnp.exp(-0.5 * jnp.sum(((a - b) / lengthscale) ** 2))
        K = jax.vmap(lambda a: jax.vmap(lambda b: k(a, b))(z))(x)
        return K if u is None else jnp.dot(K, u, precision="highest")

    return Peer("nested vmap", [lambda: build(x, z, u)], jax_memory())


def scikit_learn(X: np.ndarray, Z: Maybe, v: Maybe, lengthscale: float) -> Peer | None:
    if v is not None or not find_spec("sklearn"):
        return None
    from sklearn.metrics.pairwise import rbf_kernel

    return Peer("scikit-learn", [lambda: rbf_kernel(X, Z, gamma=0.5 / lengthscale**2)])


def pytorch(X: np.ndarray, Z: Maybe, v: Maybe, lengthscale: float, cdist: bool = False) -> Peer | None:
    if not find_spec("torch"):
        return None
    import torch

    cuda = jax.default_backend() == "gpu" and torch.cuda.is_available()
    x, z, u = (
        None if a is None else torch.from_numpy(a).to("cuda" if cuda else "cpu")
        for a in (X, X if Z is None else Z, v)
    )

    def call(rows: int) -> Any:
        a, b = x / lengthscale, z / lengthscale
        left, right = -0.5 * (a * a).sum(1), -0.5 * (b * b).sum(1)
        block = lambda i: torch.addmm(right[None], a[i : i + rows], b.T).add_(left[i : i + rows, None]).exp_()
        if cdist:
            block = lambda i: torch.cdist(a[i : i + rows], b).square_().mul_(-0.5).exp_()
        result = block(0) if u is None else torch.cat([block(i) @ u for i in range(0, len(a), rows)])
        if cuda:
            torch.cuda.synchronize()
        return result

    sizes = [len(X)] if v is None else [2048, 8192] if cuda else [256, 1024]
    return Peer(
        "PyTorch, cdist" if cdist else "PyTorch",
        [lambda rows=rows: call(rows) for rows in sizes],
        torch.cuda.memory_allocated if cuda else None,
    )


def keops(X: np.ndarray, Z: Maybe, v: Maybe, lengthscale: float) -> Peer | None:
    # At d = 100 KeOps is already ten times slower than PyTorch, and at 784 one call takes over a minute.
    if v is None or X.shape[1] > 100 or not find_spec("pykeops"):
        return None
    from pykeops.numpy import LazyTensor

    def call() -> np.ndarray:
        scale = np.float32(lengthscale * 2**0.5)
        x, z = LazyTensor(X[:, None] / scale), LazyTensor((X if Z is None else Z)[None] / scale)
        return ((-x.sqdist(z)).exp() @ v[:, None])[:, 0]

    return Peer("KeOps", [call])


ALL = {
    "jaxrkhs": ours,
    "lambda": our_lambda,
    "vmap": nested_vmap,
    "sklearn": scikit_learn,
    "torch": pytorch,
    "cdist": partial(pytorch, cdist=True),
    "keops": keops,
}
