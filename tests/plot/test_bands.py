"""The bands that `rk.plot.fit` draws, read back from the artists."""

import jax
import numpy as np
import pytest
from matplotlib.collections import PolyCollection
from scipy.special import expit

import jaxrkhs as rk
from tests.helpers import CASES, sample, squared
from tests.inference.test_conformal import quantiles
from tests.plot.test_plot import drawn, legend

pytestmark = pytest.mark.usefixtures("figures")
X, Y = sample()[0][:, 0], sample()[1]


def bands(ax):
    """Each one's x, lower edge and upper edge."""
    for artist in drawn(ax, PolyCollection):
        x, y = artist.get_paths()[0].vertices.T
        places, index = np.unique(x, return_inverse=True)
        low, high = np.full(len(places), np.inf), np.full(len(places), -np.inf)
        np.minimum.at(low, index, y), np.maximum.at(high, index, y)
        yield places, low, high


@pytest.mark.parametrize(("apply", "level", "z"), [(None, None, 1.959964), (expit, 0.5, 0.67449)])
def test_a_posterior_has_a_credible_band(apply, level, z):
    post = rk.posterior(rk.RBF(), X, Y, loss=squared, penalty=1e-2)
    ((x, *ends),) = bands(ax := rk.plot.fit(post, X, Y, apply=apply, level=level))
    expected = np.array([post.solution(x) + side * z * post.std(x) for side in (-1, 1)])
    np.testing.assert_allclose(ends, apply(expected) if apply else expected, atol=1e-4)
    assert legend(ax) == [f"{100 * (level or 0.95):g}% credible for f"]


@pytest.mark.parametrize(
    ("y", "options"),
    [
        (Y, {"loss": squared}),
        pytest.param(Y, {"loss": quantiles, "outputs": 2}, marks=pytest.mark.slow),
        pytest.param(sample("counts")[1], {"loss": CASES["poisson"].loss}, marks=pytest.mark.slow),
    ],
)
def test_a_conformal_band_is_the_interval(y, options):
    bars = rk.conformal(rk.RBF(), X, y, penalty=1e-2, level=0.8, folds=3, intercept=True, **options)
    ((x, low, high),) = bands(ax := rk.plot.fit(bars, X, y))
    np.testing.assert_allclose((low, high), bars.interval(x), 1e-4, 1e-4)
    assert "80% of new y" in legend(ax)
    assert np.all((low < (line := ax.lines[0].get_ydata())) & (line < high)) or "outputs" in options


@pytest.mark.slow
def test_each_probability_has_a_band_and_sets_have_none():
    options = {"loss": rk.losses.Softmax(), "outputs": 3, "penalty": 1e-2, "intercept": True}
    post = rk.posterior(rk.RBF(), X, labels := np.digitize(Y, [0, 1]), **options)
    found = list(bands(rk.plot.fit(post, apply=jax.nn.softmax)))
    expected = np.quantile(jax.nn.softmax(post.sample(found[0][0], 20_000, 1)), [0.025, 0.975], 0)
    np.testing.assert_allclose([own[1:] for own in found], expected.transpose(2, 0, 1), atol=0.03)
    with pytest.raises(TypeError, match="make no band"):
        rk.plot.fit(rk.conformal(rk.RBF(), X, labels, **options))


def test_a_level_needs_a_band():
    with pytest.raises(TypeError, match="level is that of a band"):
        rk.plot.fit(rk.Function(rk.RBF(), X, Y), level=0.9)
