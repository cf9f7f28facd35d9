"""What a release stores, and the answers by which a later one is held to it.

Run by that release, `python -m tests.saving.released FOLDER` writes its fixtures. Never rewrite earlier ones.
They name the functions and classes of this file and of `models.py`, which must therefore stay.
"""

import pickle
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxrkhs as rk
import jaxrkhs.sklearn as estimators
from tests.saving import models
from tests.sklearn.auto.houses import houses

X, Z = models.inputs(0, 12), models.inputs(1, 3)
x, y = X["x"], np.sin(3 * X["x"][:, 0])
TABLE, NEW_TABLE = (pd.DataFrame(own["x"], columns=["age", "dose", "size"]) for own in (X, Z))
NEW_HOUSES = pd.DataFrame(
    {
        "area": [0.4, 1.7, 2.9],
        "district": ["south", "Old Town", "west"],
        "garden": [True, False, True],
        "sold": pd.to_datetime(["2024-02-03", "2024-07-21", None]),
        "floor": 1,
        "rooms": [1, np.nan, 3],
        "house_id": [500, 501, 502],
        "owner": ["a", "b", "c"],
    }
)
UNITS = np.array([20, 3e4, 1])  # In these, a linear kernel's terms cancel.
SQUARED = {"loss": rk.losses.Squared(), "penalty": 0.05, "intercept": True}
SOFTMAX = SQUARED | {"loss": rk.losses.Softmax(), "outputs": 3}
POISSON = SQUARED | {"loss": rk.losses.Poisson()}
FIELDS = ("alpha", "intercept", "beta", "norm", "lam", "objective", "gap", "violation", "status", "history")


def halved(x):
    return x / 2


def slopes():
    return [rk.Term(x[:4], np.ones(4), loss=rk.losses.Squared(), observe=lambda f, x: jax.grad(f)(x)[0])]


def cubed(r):
    return 0.01 * r**3


def own_kernel():
    own = rk.kernel(models.cauchy, ["width"], width=2.0, shift=-0.5) + models.Weighted(np.ones(3))
    return own + 2 * rk.Periodic().after(halved) + rk.RationalQuadratic() ** 2 + rk.Polynomial(2)


def in_float32():
    """Models by name. Between them they hold every class that a file or a pickle could."""
    strings = (rk.KmerSpectrum(2) + rk.WeightedDegree(2)).on("text")
    mixed = strings + rk.WeisfeilerLehman(1, "atom").on("graph")
    mixed += (rk.RBF().on(slice(2)) * rk.Linear().on([True, False, True]) + 0.5).normalized().on("x")
    both, pair = x[:, :2], [rk.RBF(), rk.Brownian()]
    table, price, _ = houses(120)
    table["sold"] += pd.to_timedelta(table.house_id * 11, "h")
    times = {"time": np.exp(y), "event": X["row"] > 0}
    return {
        "kernel": own_kernel().on("x") + rk.Precomputed(np.eye(3) + 1).on("row"),
        "status": rk.Status.RESTRICTED,
        "mercer": rk.mercer(rk.RBF(), rk.measures.Empirical(x), 3),
        "function": rk.Function(rk.Laplacian(), x, y),
        "verdict": rk.two_sample_test(x[:6], x[6:] + 1),
        "mixed": rk.fit(mixed, X, y, **SQUARED),
        "own": rk.fit(own_kernel(), x, y, **SQUARED | {"penalty": cubed}),
        "centres": rk.fit(rk.Matern(), x, y, **SQUARED | {"penalty": rk.penalties.Ball(1.0)}, centers=4),
        "outputs": rk.fit(pair, x, both, **SQUARED | {"penalty": rk.penalties.Norm(0.1)}),
        "tuned": rk.tune(rk.RBF(), x, y, folds=2, max_steps=2, **SQUARED),
        "columns": rk.fit(rk.RBF([1, 2]).on(["dose", "age"]), TABLE, y, **SQUARED),
        "stamps": rk.fit(rk.RBF(30.0), 1.7e9 + 30 * x, y, **SQUARED),
        "offset": rk.fit(rk.RBF(), x, 1e9 + y, **SQUARED),
        "unscaled": rk.fit(rk.Linear(), UNITS * x, np.sign(y), **SQUARED | {"loss": rk.losses.Hinge()}),
        "repeats": rk.fit(rk.RBF(0.25), x[np.arange(12) % 5], y, **SQUARED | {"penalty": 1e-8}),
        "observed": rk.fit(rk.RBF(), x, y, **SQUARED, terms=slopes(), basis=jnp.sin),
        "constrained": rk.fit(
            rk.RBF(), x, y, **SQUARED, constraints=[rk.constraints.Between(Z["x"], 0, 0.1)]
        ),
        "cox": rk.fit(rk.RBF(), x, times, loss=rk.losses.Cox(), penalty=0.05),
        "posterior": rk.posterior(rk.RBF(), x, y, **SQUARED, basis=halved),
        "posterior-centres": rk.posterior(rk.RBF(), x, y, **SQUARED, centers=4),
        "posterior-observed": rk.posterior(rk.RBF(), x, y, **SQUARED, terms=slopes()),
        "posterior-softmax": rk.posterior(rk.RBF(), x, X["row"], **SOFTMAX),
        "posterior-outputs": rk.posterior(pair, x, both, **SQUARED),
        "intervals": rk.conformal(rk.RBF(), x, y, **SQUARED, basis=halved, folds=4, level=0.8),
        "intervals-offset": rk.conformal(rk.RBF(), x, 1e9 + y, **SQUARED, folds=4, level=0.8),
        "intervals-counts": rk.conformal(rk.RBF(), x, 2 * X["row"], **POISSON, folds=4, level=0.8),
        "sets": rk.conformal(rk.RBF(), x, X["row"], **SOFTMAX, folds=4, level=0.6),
        "regressor": estimators.KernelRegressor(loss=rk.losses.Huber(0.5)).fit(x, y),
        "classifier": estimators.KernelClassifier(rk.Laplacian()).fit(x, X["row"]),
        "features": estimators.KernelFeatures(n_components=2).fit(x),
        "auto-regressor": (auto := estimators.AutoKernelRegressor().fit(table, price)),
        "auto-classifier": estimators.AutoKernelClassifier().fit(table, np.where(price > 2, "dear", "cheap")),
        "auto-solution": auto.solution_,
    }


def in_float64():
    return {
        "own": rk.fit(own_kernel(), x, y, **SQUARED | {"penalty": cubed}),
        "posterior-observed": rk.posterior(rk.RBF(), x, y, **SQUARED, terms=slopes(), basis=jnp.sin),
        "intervals": rk.conformal(rk.RBF(), x, y, **SQUARED, folds=4, level=0.8),
        "regressor": estimators.KernelRegressor().fit(x, y),
    }


# As in a notebook, no module holds this code, so a pickle has it by value.
CELL = """
class Cubic(rk.Kernel):
    weight: jax.Array

    def evaluate(self, x, z):
        return (1 + self.weight * x @ z) ** 3


settings, smooth, centre = {"width": 3.0}, rk.Matern(0.7), np.array([0.5, 1.0, 1.5])
cauchy = lambda x, z: 1 / (1 + jnp.sum((x - z) ** 2) / settings["width"])
by_name = lambda x, z: jnp.exp(-((x["age"] - z["age"]) ** 2))
found = {
    "lambda": rk.fit(cauchy, x, y, **SQUARED | {"penalty": lambda r: r**3 / 100}, basis=lambda x: x[0] ** 2),
    "calls-a-kernel": rk.Function(lambda x, z: (x @ centre) * smooth(x, z) * (z @ centre), x, y),
    "subclass": rk.Function(Cubic(jnp.array(0.5)) + rk.RBF().after(lambda x: jax.nn.relu(x - 1)), x, y),
    "columns": rk.Function(by_name, TABLE, y),
    "regressor": estimators.KernelRegressor(cauchy, loss=lambda y, f: jnp.abs(y - f)).fit(x, y),
}
settings["width"] = 7.0  # The models keep the 3.
"""


def with_lambdas():
    exec(compile(CELL, "<cell>", "exec"), names := globals() | {"__name__": "__main__", "__file__": None})
    return names["found"]


def answers(name, model):
    """Arrays by name: the model's predictions under its own, and whatever else it documents."""
    points = {"mixed": Z, "columns": NEW_TABLE, "stamps": 1.7e9 + 30 * Z["x"], "unscaled": UNITS * Z["x"]}
    points["auto-solution"] = np.random.RandomState(0).uniform(-1, 1, (3, 64))
    points |= dict.fromkeys(["auto-regressor", "auto-classifier"], NEW_HOUSES)
    found = _answers(model, points.get(name, Z["x"]))
    return {f"{name}.{key}".rstrip("."): np.asarray(value) for key, value in found.items()}


def _answers(model, points):
    match model:
        case rk.Status():
            return {"": int(model)}
        case rk.Kernel():
            return {"": rk.gram(model, {"x": points, "row": Z["row"]})}
        case rk.Mercer():
            return {"": model.features(points), "eigenvalues": model.eigenvalues}
        case rk.Function():
            return {"": model(points), "norm": model.norm()}
        case rk.Solution():
            tuning = {"score": model.tuning.score, **model.tuning.parameters} if model.tuning else {}
            return {"": model(points)} | {field: getattr(model, field) for field in FIELDS} | tuning
        case rk.Posterior():
            return {"": model.solution(points), "cov": model.cov(points), "dispersion": model.dispersion}
        case rk.Conformal():
            bars = model.sets(points) if model.solution.intercept.ndim else model.interval(points)
            return {"": model.solution(points), "bars": bars, "level": model.level}
        case estimators.KernelFeatures():
            return {"": model.transform(points), "eigenvalues": model.eigenvalues_}
        case estimators.KernelRegressor():
            return {"": model.predict(points), "gap": model.solution_.gap}
        case estimators.KernelClassifier():
            return {"": model.predict_proba(points), "labels": model.predict(points)}
        case estimators.AutoKernelRegressor():
            return {
                "": model.predict(points),
                "bars": model.predict_interval(points),
                "shares": model.relevance_,
            }
        case estimators.AutoKernelClassifier():
            return {"": model.predict_proba(points), "bars": model.predict_set(points)}
    return {"": model.pvalue, "statistic": model.statistic, "gram": rk.gram(model.kernel, points)}


def write(folder, found, files=True):
    folder.mkdir(parents=True)
    (folder / "models.pickle").write_bytes(pickle.dumps(found))
    expected = {key: value for name, model in found.items() for key, value in answers(name, model).items()}
    np.savez(folder / "predictions.npz", **expected)
    for name, model in found.items():
        if files and isinstance(model, rk.Solution | rk.Function | rk.Posterior | rk.Conformal):
            rk.save(folder / f"{name}.rk", model)


if __name__ == "__main__":
    from tests.saving import released  # Under this name, a later process finds `halved`.

    warnings.simplefilter("error")
    root = Path(sys.argv[1])
    write(root / "float32", released.in_float32())
    write(root / "python{}.{}".format(*sys.version_info), released.with_lambdas(), files=False)
    jax.config.update("jax_enable_x64", True)
    write(root / "float64", released.in_float64())
