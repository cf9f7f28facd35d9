"""What is saved comes back whole, and predicts the same."""

import pickle
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxrkhs as rk
from jaxrkhs.saving.encoding import CLASSES
from tests.helpers import fit_quietly, pinball, sample, squared
from tests.saving import models

X, y, _ = sample()
alpha = np.cos(np.arange(len(X)))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.rk"


def again(path, model, **given):
    rk.save(path, model)
    return rk.load(path, **given)


@pytest.mark.quick
@pytest.mark.smoke
def test_a_solution_comes_back_whole(path, precision):
    sol = rk.fit(rk.RBF(1.0), X, y, loss=pinball, penalty=1e-2, intercept=True)
    loaded = again(path, sol)
    assert jax.tree.structure(loaded) == jax.tree.structure(sol)
    for ours, theirs in zip(jax.tree.leaves(loaded), jax.tree.leaves(sol), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    np.testing.assert_array_equal(loaded(X + 0.5), sol(X + 0.5))
    assert loaded.status is rk.Status.CONVERGED and repr(loaded) == repr(sol)
    assert [file.name for file in path.parent.iterdir()] == ["model.rk"]


@pytest.mark.slow
@pytest.mark.quick
def test_a_file_of_format_1_opens(precision):
    sol = rk.load(Path(__file__).with_name("format1.rk"), kernel=models.kernel())
    predicted = [[0.05087534, 1.4439346], [-0.04340611, 0.55327237], [0.33664095, 0.8612503]]
    # They were summed in float32, from terms whose sizes add up to 1,200.
    np.testing.assert_allclose(sol(models.inputs(1, 3)), predicted, atol=1200 * np.finfo(np.float32).eps)
    numbers = [sol.lam, sol.objective, sol.tuning.score]
    np.testing.assert_allclose(numbers, [0.031881407, 0.120010465, 1.1904535])
    assert sol.status is rk.Status.CONVERGED and sol.penalty.lam == sol.lam


def test_the_format_knows_every_public_kernel_and_penalty():
    kernels = [getattr(rk, name) for name in rk.__all__ if name != "Kernel"]
    kernels = {k for k in kernels if isinstance(k, type) and issubclass(k, rk.Kernel)}
    assert len(kernels) > 10
    assert kernels | {getattr(rk.penalties, name) for name in rk.penalties.__all__} <= set(CLASSES.values())


@pytest.mark.slow
@pytest.mark.parametrize("penalty", [rk.penalties.Norm(0.05), rk.penalties.Ball(1.0), lambda r: 0.01 * r**3])
def test_a_file_keeps_a_built_in_penalty_and_marks_a_function(path, penalty):
    sol = rk.fit(rk.RBF(1.0), X, y, loss=squared, penalty=penalty)
    loaded = again(path, sol)
    np.testing.assert_array_equal(loaded(X), sol(X))
    if type(penalty) in CLASSES.values():
        assert repr(loaded.penalty) == repr(penalty)
    else:
        with pytest.raises(TypeError, match="a file does not hold"):
            loaded.penalty(1.0)


@pytest.mark.slow
def test_centres_and_a_missed_tolerance(path):
    sol = fit_quietly(rk.RBF(1.0), X, y, loss=pinball, penalty=1e-4, centers=8, max_steps=1)
    loaded = again(path, sol)
    np.testing.assert_array_equal(loaded(X), sol(X))
    assert loaded.status is rk.Status.MAX_STEPS and not loaded.converged


def test_columns_are_still_matched_by_name(path):
    table = pd.DataFrame(X, columns=["age", "dose"])
    f = rk.Function(rk.RBF([0.5, 2.0]), table, alpha)
    np.testing.assert_array_equal(again(path, f)(table[["dose", "age"]]), f(table))


def test_timestamps_keep_their_seconds_in_either_precision(path):
    times = 1.7e9 + np.array([0.0, 30, 60])
    rk.save(path, rk.Function(rk.RBF(30.0), times, np.array([1.0, 0, 0])))
    for wide in (False, True):
        with jax.enable_x64(wide):
            values = rk.load(path)(times)
        assert values.dtype == (np.float64 if wide else np.float32)
        np.testing.assert_allclose(values, np.exp([0, -0.5, -2]), rtol=1e-6)


def test_float64_is_not_rounded_to_float32(path):
    with jax.enable_x64(True):
        f = rk.Function(rk.RBF(1.0), X, alpha)
        np.testing.assert_array_equal(again(path, f).alpha, alpha, strict=True)
    with pytest.raises(ValueError, match=r"float64 model.*jax_enable_x64"):
        rk.load(path)
    with jax.enable_x64(True):
        pickled = pickle.dumps(f)
    for use in (lambda: pickle.loads(pickled), lambda: f(X)):
        with pytest.raises(ValueError, match="float64 model"):
            use()


def test_a_users_function_is_passed_again_and_its_parameters_come_from_the_file(path):
    f = rk.Function(rk.kernel(models.cauchy, width=3.0, shift=0.5) + rk.RBF(2.0), X, alpha)
    rk.save(path, f)
    with pytest.raises(ValueError, match=r"has code of yours.*kernel="):
        rk.load(path)
    for given in (models.cauchy, rk.kernel(models.cauchy, width=1.0, shift=0.0) + rk.RBF(1.0)):
        np.testing.assert_array_equal(rk.load(path, kernel=given)(X), f(X))
    with pytest.raises(ValueError, match="kernel does not work"):
        rk.load(path, kernel=lambda x, z: x @ z)
    with pytest.raises(ValueError, match="where it gave"):
        rk.load(path, kernel=lambda x, z, width, shift: jnp.exp(-jnp.sum((x - z) ** 2) / width))


def test_a_variable_that_the_kernel_reads_must_be_as_it_was(path):
    width = 1.0
    kernel = lambda x, z: jnp.exp(-jnp.sum((x - z) ** 2) / width)
    rk.save(path, rk.Function(kernel, X, alpha))
    width = 1.01
    with pytest.raises(ValueError, match="must be as they were"):
        rk.load(path, kernel=kernel)


@pytest.mark.parametrize("name", ["models/", "models/.", "models/one.rk", "models/../one.rk"])
def test_a_missing_folder_gives_the_error_that_open_gives(tmp_path, name):
    with pytest.raises(OSError) as expected:
        open(f"{tmp_path}/{name}", "wb").close()
    with pytest.raises(expected.type):
        rk.save(f"{tmp_path}/{name}", rk.Function(rk.RBF(1.0), X, alpha))
    assert not list(tmp_path.iterdir())


def test_a_network_gets_its_saved_weights(path):
    deep = lambda seed: rk.RBF(1.0).after(eqx.nn.MLP(2, 3, 4, 1, key=jax.random.key(seed)))
    f = rk.Function(deep(0), X, alpha)
    np.testing.assert_array_equal(again(path, f, kernel=deep(1))(X), f(X))


def test_what_cannot_be_saved_is_refused_before_writing(path):
    f = rk.Function(rk.RBF(1.0), X, alpha)
    with pytest.raises(TypeError, match="model is a list"):
        rk.save(path, [f])
    with pytest.raises(TypeError, match="file name first"):
        rk.save(f, path)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda f: rk.save(path, f))(f)
    with pytest.raises(ValueError, match="cannot be saved"):
        rk.save(path, eqx.tree_at(lambda f: f.alpha, f, np.full(len(X), np.nan)))
    assert not list(path.parent.iterdir())
