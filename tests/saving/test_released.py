"""What release a50f342 exported and stored still works."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrkhs as rk
from tests.saving import released

FOLDER = Path(__file__).parent / "a50f342"
with np.load(FOLDER / "predictions.npz") as _file:
    PREDICTIONS = dict(_file)


def test_every_name_keeps_its_arguments_and_their_defaults():
    now = released.interface()
    for name, parameters in json.loads((FOLDER / "interface.json").read_text()).items():
        positional = [p for p in parameters if not p.startswith(("keyword ", "**"))]
        assert now[name][: len(positional)] == positional and set(parameters) <= set(now[name]), name
        assert all("=" in p for p in set(now[name]) - set(parameters)), name


@pytest.mark.parametrize("name", PREDICTIONS)
def test_a_pickle_predicts_the_same(name):
    model = pickle.loads((FOLDER / "models.pickle").read_bytes())[name]
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert_allclose(released.predict(name, each), PREDICTIONS[name], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.rk")), ids=lambda path: path.stem)
def test_a_file_predicts_the_same_and_has_the_fields_of_its_pickle(path):
    sol, pickled = rk.load(path), pickle.loads((FOLDER / "models.pickle").read_bytes())[path.stem]
    assert_allclose(released.predict(path.stem, sol), PREDICTIONS[path.stem], rtol=1e-5, atol=1e-6)
    assert repr(sol) == repr(pickled) and sol.converged and (sol.tuning is None) == (path.stem != "tuned")
