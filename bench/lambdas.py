"""First fits with kernels that are lambdas, and warm matrices of those that are not radial.

`python -m bench.waiting --script lambdas` runs it. Like `bench.notebook`, it uses only the public interface.
"""

import json
import sys
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxrkhs as rk

KERNELS = {
    "Gaussian": lambda x, z: jnp.exp(-jnp.sum((x - z) ** 2) / 20),
    "Laplacian": lambda x, z: jnp.exp(-jnp.sum(jnp.abs(x - z)) / 10),
    "product of Cauchy": lambda x, z: jnp.prod(1 / (1 + (x - z) ** 2 / 10)),
}


def seconds(call: Callable[[], Any], repeats: int) -> float:
    return min(timeit.repeat(lambda: jax.block_until_ready(call()), number=1, repeat=repeats))


def main(n: int, count: int) -> None:
    X, Z = np.random.default_rng(0).normal(size=(2, 31 * n, 10)).astype(np.float32)
    fit = lambda k: rk.fit(k, X[:n], np.sin(X[:n, 0]), loss=lambda y, f: (y - f) ** 2, penalty=1e-3)
    steps = [(f"first fit, {name}", partial(fit, k), 1) for name, k in KERNELS.items()]
    for name, k in list(KERNELS.items())[1:]:
        steps += [(f"gram, {name}", partial(rk.gram, k, X, Z), 4)]
        steps += [(f"K·v, {name}", partial(rk.gram_matvec, k, X, Z, Z[:, 0]), 4)]
    for name, call, repeats in steps[:count]:
        print(json.dumps({"step": name, "seconds": seconds(call, repeats)}), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
