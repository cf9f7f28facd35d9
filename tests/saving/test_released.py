"""The files and pickles of each release open whole, and give the answers that they gave then."""

import functools
import pickle
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrkhs as rk
from tests.saving import released

HERE = Path(__file__).parent
# The last has the same lambdas from JAX 0.7.2, with no variable changed after the fit.
FOLDERS = "a50f342", "7839bd3/float32", "7839bd3/float64", "7839bd3/python3.11", "7839bd3/jax0.7-python3.11"
# The estimators for tables hold an encoder of scikit-learn's, which warns under any other version of that.
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


@functools.cache
def expected(folder):
    with np.load(HERE / folder / "predictions.npz") as file:
        return dict(file)


@functools.cache
def unpickled(folder):
    return pickle.loads((HERE / folder / "models.pickle").read_bytes())


@pytest.fixture
def folder(request):
    """The folder, with the precision that it was written in."""
    if "python" in request.param and not request.param.endswith("python{}.{}".format(*sys.version_info)):
        pytest.skip("It holds the bytecode of another Python.")
    with jax.enable_x64(request.param.endswith("float64")):
        yield request.param


def assert_same_answers(folder, name, model):
    found, fit = released.answers(name, model), getattr(model, "solution_", getattr(model, "solution", model))
    # Another processor or JAX sums the terms of f in another order.
    rounding = np.finfo(np.float32).eps * np.abs(getattr(fit, "alpha", 0)).sum()
    atol = 1e-6 if folder == "a50f342" else max(1e-6, rounding)
    for key, value in expected(folder).items():
        if key.split(".")[0] != name:
            continue
        if value.dtype.kind != "f" or (isinstance(model, rk.Solution) and key != name):
            assert_array_equal(found[key], value, key)
        elif folder.endswith("float64"):
            assert_allclose(found[key], value, rtol=1e-10, atol=1e-11, err_msg=key)
        else:
            offset = 1e9 * (np.abs(value) > 1e8)
            assert_allclose(found[key] - offset, value - offset, rtol=1e-5, atol=atol, err_msg=key)


PICKLES = [(folder, name) for folder in FOLDERS for name in expected(folder) if "." not in name]
FILES = [(folder, path.stem) for folder in FOLDERS for path in sorted((HERE / folder).glob("*.rk"))]


@pytest.mark.smoke
@pytest.mark.parametrize("folder", FOLDERS, indirect=True)
def test_the_pickles_load(folder):
    assert set(unpickled(folder)) == {name for own, name in PICKLES if own == folder}


@pytest.mark.parametrize(("folder", "name"), PICKLES, indirect=["folder"])
def test_a_pickle_answers_the_same(folder, name):
    model = unpickled(folder)[name]
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert_same_answers(folder, name, each)


@pytest.mark.parametrize(("folder", "name"), FILES, indirect=["folder"])
def test_a_file_answers_the_same(folder, name, tmp_path):
    kernel = released.own_kernel() if name == "own" else None
    model = rk.load(HERE / folder / f"{name}.rk", kernel)
    rk.save(tmp_path / "again.rk", model)
    for each in (model, rk.load(tmp_path / "again.rk", kernel)):
        assert_same_answers(folder, name, each)
        assert repr(each) == repr(unpickled(folder)[name])
