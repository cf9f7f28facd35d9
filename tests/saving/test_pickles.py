"""Pickles hold users' code, and the values that it read."""

import copy
import importlib.util
import math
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
from jax.nn import relu

import jaxrkhs as rk
from jaxrkhs.core import retracing
from jaxrkhs.objectives.penalties import as_penalty
from jaxrkhs.sklearn import KernelRegressor
from tests.helpers import sample
from tests.saving import models
from tests.sklearn import data

X, alpha = sample()[0], np.cos(np.arange(48))
again = lambda model: pickle.loads(pickle.dumps(model))


@pytest.mark.quick
@pytest.mark.smoke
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


@pytest.fixture
def elsewhere(monkeypatch):
    """Loads a pickle as a JAX would that writes every formula in other operations."""

    def load(model):
        data = pickle.dumps(model)
        with monkeypatch.context() as patch:
            patch.setattr(retracing, "_digest", lambda _: "another")
            return pickle.loads(data)

    return load


@pytest.mark.smoke
def test_a_lambda_outlives_a_new_formula_for_a_kernel_that_it_calls(monkeypatch):
    smooth, weights = rk.RBF(0.7), np.array([0.5, 2.0])
    data = pickle.dumps(f := rk.Function(lambda x, z: 3 * smooth(weights * x, weights * z), X, alpha))
    monkeypatch.setattr(rk.RBF, "profile", lambda _, r2: 1 / jnp.exp(-(-0.5 * r2)))
    np.testing.assert_allclose(again(pickle.loads(data))(X), f(X), atol=1e-5)


@pytest.mark.smoke
def test_a_changed_variable_that_cannot_be_put_back_is_refused(elsewhere):
    settings = {"a": 2.0, "b": 3.0, "weights": np.ones(2)}
    kernel = lambda x, z: settings["a"] + settings["b"] * (settings["weights"] * x) @ z
    f = rk.Function(kernel, X, alpha)
    np.testing.assert_array_equal(elsewhere(f)(X), f(X))
    for change in {"a": 7.0}, {"a": 3.0, "b": 2.0}, {"a": 2.0, "b": 3.0, "weights": np.zeros(2)}:
        settings |= change
        with pytest.raises(ValueError, match="reads other numbers than it did in the fit"):
            elsewhere(f)


def test_a_network_and_a_subclass_load_under_another_jax(elsewhere):
    class Dot(rk.Kernel):
        def evaluate(self, x, z):
            return math.pi * x @ z

    f = rk.Function(Dot().after(eqx.nn.MLP(2, 3, 4, 1, key=jax.random.key(0))), X, alpha)
    np.testing.assert_array_equal(elsewhere(f)(X), f(X))


def test_a_users_module_that_may_have_changed_is_refused(elsewhere):
    def importing(x, z):
        from tests.saving.models import cauchy

        return cauchy(x, z, 1.0, 0.0)

    for kernel in models.Weighted(np.ones(2)), lambda x, z: models.cauchy(x, z, 1.0, 0.0), importing:
        with pytest.raises(ValueError, match="same versions of JAX and of tests"):
            elsewhere(rk.Function(kernel, X, alpha))


def test_the_bytecode_of_another_python_is_not_run(monkeypatch):
    with_code, without = (
        pickle.dumps(KernelRegressor(loss=loss)) for loss in (lambda y, f: f, models.cauchy)
    )
    monkeypatch.setattr(importlib.util, "MAGIC_NUMBER", b"next")
    assert pickle.loads(without).loss is models.cauchy
    with pytest.raises(ValueError, match=r"compiled by Python 3\..*rk\.save"):
        pickle.loads(with_code)


def test_a_failure_under_another_jax_names_both_versions(monkeypatch):
    data, version = pickle.dumps(KernelRegressor(loss=lambda y, f: jnp.abs(y - f) + relu(f))), jax.__version__
    monkeypatch.delattr(sys.modules[relu.__module__], "relu")
    with pytest.raises(AttributeError):
        pickle.loads(data)
    monkeypatch.setattr(jax, "__version__", "9.9")
    with pytest.raises(ValueError, match=rf"AttributeError.*made with JAX {version}, and this is 9\.9"):
        pickle.loads(data)


@pytest.mark.smoke
def test_the_shapes_of_this_jax_come_back_whole():
    spec = jax.ShapeDtypeStruct((2, 3), np.int32, sharding=jnp.ones(1).sharding, weak_type=True)
    assert copy.copy(spec) == spec != jax.ShapeDtypeStruct((2, 3), np.int32)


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
        "import sys, joblib, tests.conftest; "  # So that it compiles as this process does.
        "f, model, X, values, predicted = joblib.load(sys.argv[1]); "
        "assert (f(X) == values).all() and (model.predict(X) == predicted).all(); "
        "assert f.kernel.kernels[0].weight == 0.5 and model.loss(1, 4) == 9 and model.solver.init(X)"
    )
    subprocess.run(
        [sys.executable, "-c", script, tmp_path / "models"], cwd=Path(__file__).parents[2], check=True
    )
