"""Time cross-validation of a hinge lambda along a path of λ, beside GridSearchCV(SVC) on the same cores."""

import jax.numpy as jnp
import numpy as np
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from sklearn.svm import SVC

import jaxrkhs as rk

from . import datasets
from .harness import Compilation, Row, arguments, report, timed

LENGTHSCALE = 2.0


def race(n: int, folds: int, lams: np.ndarray) -> list[Row]:
    name, (X, y, _, _) = datasets.load_or_invent("magic", n)
    fold, clock = np.arange(n) % folds, Compilation()
    grid = {"C": 1 / (2 * np.sum(fold > 0) * lams)}
    search = GridSearchCV(
        SVC(gamma=0.5 / LENGTHSCALE**2), grid, cv=PredefinedSplit(fold), n_jobs=-1, refit=False
    )
    options = {"penalties": lams, "folds": fold, "intercept": True, "progress": False}
    hinge = lambda y, f: jnp.maximum(1 - y * f, 0)
    ours = lambda: np.mean(
        np.sign(rk.cross_predict(rk.RBF(LENGTHSCALE), X, y, loss=hinge, **options)) == y, 1
    )
    calls = {"jaxrkhs, first call": ours, "jaxrkhs": ours}
    calls["GridSearchCV"] = lambda: search.fit(X, y).cv_results_["mean_test_score"]
    rows = []
    for method, call in calls.items():
        seconds, accuracy = timed(call)
        row = {"task": name, "method": method, "run_s": seconds, "compile_s": clock.take()}
        rows.append(row | {"best_accuracy": f"{accuracy.max():.4f}", "best_lam": lams[accuracy.argmax()]})
    return [row | {"ratio": rows[-1]["run_s"] / row["run_s"]} for row in rows]


def main(argv: list[str] | None = None) -> None:
    parser = arguments(__doc__)
    parser.add_argument("--n", type=int, default=5000)
    parser.add_argument("--folds", type=int, default=10)
    parser.add_argument(
        "--lams", type=float, nargs=3, default=[1e-2, 1e-6, 20], metavar=("FIRST", "LAST", "COUNT")
    )
    options = parser.parse_args(argv)
    first, last, count = options.lams
    report(
        "folds",
        race(options.n, options.folds, np.geomspace(first, last, int(count))),
        options.out,
        lambda row: row["task"],
    )


if __name__ == "__main__":
    main()
