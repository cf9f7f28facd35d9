"""`python -m jaxrkhs`: quantile bands from a loss that is written as a lambda."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxrkhs as rk


def sample(rng: np.random.Generator, n: int) -> tuple[np.ndarray, np.ndarray]:
    """A wave whose noise grows from left to right."""
    x = rng.uniform(0, 6, n)
    return x, np.sin(2 * x) + (0.1 + 0.1 * x) * rng.normal(size=n)


def main() -> None:
    rng = np.random.default_rng(0)
    (x, y), (x_test, y_test) = sample(rng, 1000), sample(rng, 5000)
    device = jax.devices()[0]
    name = f"{device.platform} ({device.device_kind})"
    print(f"jaxrkhs {rk.__version__}, JAX {jax.__version__}, device: {name}")
    print(f"Fitting three quantiles to {len(x)} points. The first fit includes compilation.\n")
    print("quantile  objective       gap  converged  held-out share below")

    below = {}
    for tau in (0.1, 0.5, 0.9):
        pinball = lambda y, f, tau=tau: jnp.maximum(tau * (y - f), (tau - 1) * (y - f))
        sol = rk.fit(rk.RBF(0.7), x, y, loss=pinball, penalty=1e-4, intercept=True)
        below[tau] = np.mean(y_test < np.asarray(sol(x_test)))
        figures = f"{sol.objective:9.6f}  {sol.gap:8.1e}  {bool(sol.converged)!s:>9}"
        print(f"{tau:8}  {figures}  {below[tau]:20.3f}")
    print(f"\nHeld-out coverage of the 80% band: {below[0.9] - below[0.1]:.3f}")


if __name__ == "__main__":
    main()
