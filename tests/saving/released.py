"""What a release exported and stored.

Run by that release, `python -m tests.saving.released FOLDER` writes its fixtures. Never rewrite earlier ones.
"""

import inspect
import json
import pickle
import sys
from pathlib import Path

import numpy as np

import jaxrkhs as rk
import jaxrkhs.sklearn
from tests.saving import models

X = models.inputs(0, 12)
x, y = X["x"], np.sin(3 * X["x"][:, 0])


def halved(x):
    return x / 2


def interface():
    """Each public name and public member of a class, with its parameters if it has any."""

    def parameters(value):
        if not inspect.isfunction(value):
            return []
        each = inspect.signature(value).parameters.values()
        return ["keyword " * (p.kind == p.KEYWORD_ONLY) + str(p.replace(annotation=p.empty)) for p in each]

    found = {}
    for module in (rk, rk.losses, rk.penalties, rk.measures, rk.plot, jaxrkhs.sklearn):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = parameters(value)
            ours = [cls for cls in getattr(value, "__mro__", ()) if cls.__module__.startswith("jaxrkhs")]
            for key in {key for cls in ours for key in [*vars(cls), *inspect.get_annotations(cls)]}:
                if key in ("__init__", "__call__") or not key.startswith("_"):
                    found[f"{path}.{key}"] = parameters(getattr(value, key, None))
    return found


def stored():
    """Models by name. Between them they hold every class that a pickle could."""
    mixed = (rk.KmerSpectrum(2) + rk.WeightedDegree(2)).on("text") + rk.WeisfeilerLehman(1, "atom").on(
        "graph"
    )
    mixed += (rk.RBF().on(slice(2)) * rk.Linear().on([True, False, True]) + 0.5).normalized().on("x")
    own = rk.kernel(models.cauchy, ["width"], width=2.0, shift=-0.5) + models.Weighted(np.ones(3))
    own += 2 * rk.Periodic().after(halved) + rk.RationalQuadratic() ** 2 + rk.Polynomial(2)
    squared, estimators = {"loss": rk.losses.Squared(), "intercept": True}, jaxrkhs.sklearn
    return {
        "kernel": own.on("x") + rk.Precomputed(np.eye(3) + 1).on("row"),
        "mixed": rk.fit(mixed, X, y, penalty=0.05, **squared),
        "centres": rk.fit(rk.Matern(), x, y, penalty=rk.penalties.Ball(1.0), centers=4, **squared),
        "outputs": rk.fit([rk.RBF(), rk.Brownian()], x, x[:, :2], penalty=rk.penalties.Norm(0.1), **squared),
        "tuned": rk.tune(rk.RBF(), x, y, penalty=0.05, folds=2, max_steps=2, **squared),
        "status": rk.Status.RESTRICTED,
        "mercer": rk.mercer(rk.RBF(), rk.measures.Empirical(x), 3),
        "regressor": estimators.KernelRegressor(loss=rk.losses.Huber(0.5)).fit(x, y),
        "classifier": estimators.KernelClassifier(rk.Laplacian()).fit(x, X["row"]),
        "features": estimators.KernelFeatures(n_components=2).fit(x),
    }


def predict(name, model):
    Z = models.inputs(1, 3)
    use = {
        "kernel": lambda: rk.gram(model, {"x": Z["x"], "row": Z["row"]}),
        "mixed": lambda: model(Z),
        "status": lambda: int(model),
        "mercer": lambda: model.features(Z["x"]),
        "regressor": lambda: model.predict(Z["x"]),
        "classifier": lambda: model.predict_proba(Z["x"]),
        "features": lambda: model.transform(Z["x"]),
    }
    return np.asarray(use.get(name, lambda: model(Z["x"]))())


if __name__ == "__main__":
    from tests.saving import released  # Under this name, a later process finds `halved`.

    folder, found = Path(sys.argv[1]), released.stored()
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in sorted(interface().items()))
    (folder / "interface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    (folder / "models.pickle").write_bytes(pickle.dumps(found))
    np.savez(folder / "predictions.npz", **{name: predict(name, model) for name, model in found.items()})
    for name, model in found.items():
        if isinstance(model, rk.Solution):
            rk.save(folder / f"{name}.rk", model)
