"""One model that has every part which the file format knows. `format1.rk` holds it.

`python -m tests.saving.models NAME` writes the fixture of a new format. Never rewrite an earlier one.
"""

import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxrkhs as rk


class Place(NamedTuple):
    east: np.ndarray
    north: np.ndarray


class Weighted(rk.Kernel):
    weights: jax.Array

    def evaluate(self, x, z):
        return jnp.sum(self.weights * x * z)


def cauchy(x, z, width, shift):
    return shift**2 + 1 / (1 + jnp.sum((x - z) ** 2) / width)


def inputs(seed, n):
    rng = np.random.RandomState(seed)  # Its stream is frozen.
    return {
        "x": rng.uniform(0, 2, (n, 3)),
        "row": rng.randint(0, 3, n),
        "text": ["".join(rng.choice(list("ACé"), 3 + i % 3)) for i in range(n)],
        "graph": [([(0, 1), (1, 2)], rng.randint(0, 2, 3).tolist()) for _ in range(n)],
        "place": Place(rng.normal(size=n), rng.normal(size=n)),
    }


def kernel():
    vectors = (
        rk.RBF([0.5, 1, 2]) * rk.Matern(1.5, 2.5).on(slice(0, 2))
        + rk.RationalQuadratic(0.7, 2).on([2, 0]) ** 2
        + rk.Periodic(0.9, 3).on([True, False, True])
        + 0.3 * rk.Laplacian(1.1)
        + rk.Linear().after(jax.tree_util.Partial(jnp.dot, jnp.array([0.1, 0.2, 0.3])))
        + rk.Polynomial(3, 0.5).normalized()
        + rk.Brownian()
        + rk.kernel(cauchy, ["width"], width=2.0, shift=-0.5)
        + Weighted(jnp.array([0.3, 0.2, 0.1]))
        + 0.25
    )
    return (
        vectors.on("x")
        + rk.Precomputed(np.eye(3) + 1).on("row")
        + (rk.KmerSpectrum(2) + rk.WeightedDegree(2)).on("text")
        + rk.WeisfeilerLehman(1, "atom").on("graph")
        + rk.RBF(1.3).on("place")
    )


def fitted():
    X = inputs(0, 12)
    y = np.stack([np.sin(3 * X["x"][:, 0]), X["row"]], 1)
    kernels = [kernel(), rk.RBF(0.8).on("x") + rk.KmerSpectrum(1).on("text")]
    return rk.tune(
        kernels, X, y, loss=rk.losses.Squared(), penalty=0.05, intercept=True, folds=2, max_steps=2
    )


if __name__ == "__main__":
    rk.save(sys.argv[1], sol := fitted())
    print(repr(np.asarray(sol(inputs(1, 3)))), sol.lam, sol.objective, sol.tuning.score)
