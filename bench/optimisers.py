"""How far optax gets in a fixed number of steps, in float64 with lengthscale 2."""

import warnings

import jax
import optax

import jaxrkhs as rk

from . import datasets
from .fits import LOSSES
from .harness import arguments, report

PROBLEMS = [
    ("squared", "kin40k", 1e-5),
    ("logistic", "magic", 1e-5),
    ("hinge", "magic", 1e-5),
    ("pinball", "kin40k", 1e-4),
]


def main(argv: list[str] | None = None) -> None:
    parser = arguments(__doc__)
    parser.add_argument("--n", type=int, default=2000)
    parser.add_argument("--steps", type=int, default=500)
    args = parser.parse_args(argv)
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", rk.ConvergenceWarning)
    rows = []
    for loss, name, lam in PROBLEMS:
        X, y, *_ = datasets.load(name, args.n)
        options = {"loss": LOSSES[loss], "penalty": lam}
        best = rk.fit(rk.RBF(2.0), X, y, tol=1e-12, **options)
        lower = float(best.objective - best.gap)
        for method, solver in {"adam(0.05)": optax.adam(0.05), "lbfgs()": optax.lbfgs()}.items():
            sol = rk.fit(rk.RBF(2.0), X, y, solver=solver, tol=1e-9, max_steps=args.steps, **options)
            row = {"loss": loss, "data": name, "lam": lam, "method": method, "steps": int(sol.steps)}
            rows.append(row | {"excess": float(sol.objective) / lower - 1, "gap": float(sol.gap) / lower})
    report("optimisers", rows, args.out, lambda row: f"{row['loss']}, {row['data']}", "excess")


if __name__ == "__main__":
    main()
