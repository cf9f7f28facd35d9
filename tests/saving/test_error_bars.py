"""Posteriors and conformal predictors in files and in pickles.

`python -m tests.saving.test_error_bars` wrote the fixtures. Never rewrite them.
"""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrkhs as rk
from tests.helpers import CASES, N, sample, squared

X, Y, W = sample()
NEW, LABELS, HERE = sample(seed=1)[0][:9], np.digitize(Y, [0, 1]), Path(__file__).parent
slope = rk.Term(X[:4], np.ones(4), loss=squared, observe=lambda f, x: jax.grad(f)(x)[0])
OPTIONS = {
    "plain": {"y": Y, "loss": squared, "weights": W, "intercept": True, "basis": lambda x: x},
    "centres": {"y": Y, "loss": squared, "centers": NEW[:8], "intercept": True},
    "softmax": {"y": LABELS, "loss": rk.losses.Softmax(), "outputs": 3, "intercept": True},
    "counts": {"y": sample("counts")[1], "loss": CASES["poisson"].loss, "intercept": True},
    "observed": {"y": Y, "loss": squared, "terms": [slope]},
    "kernels": {"y": np.stack([Y, Y**2], 1), "loss": rk.losses.Squared(), "outputs": 2}
    | {"kernel": [rk.RBF(), rk.Matern()]},
    "offset": {"y": Y.astype(float) + 1e9, "loss": squared, "intercept": True},
}
FIXTURES = [
    (rk.posterior, "observed"),
    (rk.posterior, "centres"),
    (rk.conformal, "plain"),
    (rk.conformal, "softmax"),
]


def make(call, name):
    return call(**({"kernel": rk.RBF(), "X": X, "penalty": 1e-2} | OPTIONS[name]))


def answers(bars):
    if isinstance(bars, rk.Posterior):
        found = bars.std(NEW), bars.cov(NEW), bars.dispersion
    else:
        found = (*bars.interval(NEW), bars.level) if bars._residuals else (bars.sets(NEW),)
    return np.concatenate([np.ravel(own) for own in (bars.solution(NEW), *found)], dtype=float)


@pytest.mark.parametrize("call", [rk.posterior, rk.conformal])
@pytest.mark.parametrize(
    "name",
    [
        name if name in ("plain", "centres") else pytest.param(name, marks=pytest.mark.full)
        for name in OPTIONS
    ],
)
def test_a_loaded_model_gives_the_same_answers(call, name, tmp_path, precision):
    expected = answers(bars := make(call, name))
    rk.save(tmp_path / "first", bars)
    rk.save(tmp_path / "second", rk.load(tmp_path / "first"))
    for other in rk.load(tmp_path / "second"), pickle.loads(pickle.dumps(bars)):
        assert type(other) is type(bars)
        assert_allclose(answers(other), expected, 0, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("call", [rk.posterior, rk.conformal])
def test_a_kernel_of_your_own_is_passed_again(call, tmp_path):
    cauchy = lambda x, z: 1 / (1 + jnp.sum((x - z) ** 2))
    rk.save(tmp_path / "model", bars := call(cauchy, X, Y, loss=squared, penalty=1e-2))
    for other in rk.load(tmp_path / "model", cauchy), pickle.loads(pickle.dumps(bars)):
        assert_allclose(answers(other), answers(bars), atol=1e-5)
    with pytest.raises(ValueError, match="Pass it again"):
        rk.load(tmp_path / "model")


def test_a_pickle_leaves_out_the_factorisation():
    bars = make(rk.posterior, "plain")
    assert len(pickle.dumps(bars)) - len(pickle.dumps(bars.solution)) < 4 * N * N


@pytest.mark.parametrize(("call", "name"), FIXTURES)
def test_the_fixtures_open(call, name, dtype):
    with np.load(HERE / "format2-error-bars/answers.npz") as saved:
        expected = saved[stem := f"{call.__name__}-{name}"]
    assert_allclose(answers(rk.load(HERE / f"format2-error-bars/{stem}.rk")), expected, atol=1e-4)


if __name__ == "__main__":
    (folder := HERE / "format2-error-bars").mkdir()
    models = {f"{call.__name__}-{name}": make(call, name) for call, name in FIXTURES}
    for stem, model in models.items():
        rk.save(folder / f"{stem}.rk", model)
    np.savez(folder / "answers.npz", **{stem: answers(model) for stem, model in models.items()})
