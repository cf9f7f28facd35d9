"""Pickles hold users' code, and the values that it read."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import joblib
import numpy as np
import optax
import pytest

import jaxrkhs as rk
from jaxrkhs.objectives.penalties import as_penalty
from jaxrkhs.sklearn import KernelRegressor
from tests.helpers import sample
from tests.sklearn import data

X, alpha = sample()[0], np.cos(np.arange(48))
again = lambda model: pickle.loads(pickle.dumps(model))


@pytest.mark.quick
def test_a_pickle_keeps_the_values_that_a_function_read_in_the_fit(dtype):
    settings, order, functions = {"offset": 3.0}, np.array([1, 0]), []
    for degree in (1, 2.5):
        kernel = lambda x, z: (x[order] @ z[order] + settings["offset"] * 9) ** degree  # noqa: B023
        functions.append(rk.Function(kernel, X, alpha))
    settings["offset"], order[:] = 7.0, 0
    for copied in (again(functions[0]), copy.deepcopy(functions[0])):
        np.testing.assert_array_equal(copied(X), functions[0](X))


def test_a_function_whose_formula_has_changed_is_not_pickled():
    settings = {"power": 3}
    Q = as_penalty(lambda r: r ** settings["power"])
    assert again(Q).captured.program == Q.captured.program
    settings["power"] = 4
    with pytest.raises(pickle.PicklingError, match="no longer has the formula"):
        pickle.dumps(Q)


def test_a_copy_of_an_estimator_shares_its_functions():
    model = KernelRegressor(loss=lambda y, f: abs(y - f))
    assert copy.copy(model).loss is copy.deepcopy(model).loss is model.loss
    assert again(model).loss(1, 4) == 3


@pytest.mark.slow
def test_lambdas_classes_and_optimisers_load_in_a_new_process(tmp_path):
    class Weighted(rk.Kernel):
        weight: jax.Array
        power: int = eqx.field(static=True, default=2)

        def evaluate(self, x, z):
            return (self.weight * x @ z) ** self.power

    class Shifted(Weighted):
        def evaluate(self, x, z):
            return 1 + super().evaluate(x, z)

    f = rk.Function(Shifted(jnp.array(0.5)) + rk.RBF().after(lambda x: jax.nn.relu(x)), X, alpha)
    model = (
        KernelRegressor(loss=lambda y, f: (y - f) ** 2).fit(data.X, data.y).set_params(solver=optax.adam(0.1))
    )
    joblib.dump((f, model, X, f(X), model.predict(X)), tmp_path / "models")
    script = (
        "import sys, joblib; f, model, X, values, predicted = joblib.load(sys.argv[1]); "
        "assert (f(X) == values).all() and (model.predict(X) == predicted).all(); "
        "assert f.kernel.kernels[0].weight == 0.5 and model.loss(1, 4) == 9 and model.solver.init(X)"
    )
    subprocess.run(
        [sys.executable, "-c", script, tmp_path / "models"], cwd=Path(__file__).parents[2], check=True
    )
