"""The statistics round the fit, on numbers whose truth is known."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression

import jaxrkhs as rk
from jaxrkhs.sklearn.auto.calibration import Calibration
from jaxrkhs.sklearn.auto.relevance import Importance, needless
from jaxrkhs.sklearn.auto.task import SAMPLE, Task, sample_rows


@pytest.mark.parametrize("outputs", [1, 3])
def test_calibration_on_many_rows_is_logistic_regression(outputs):
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(20_000, outputs))
    logits = np.hstack([0 * scores, 2 * scores - 1]) if outputs == 1 else scores @ np.tri(3) + [0, 1, -1]
    classes = np.argmax(logits + rng.gumbel(size=logits.shape), 1)
    calibration = Calibration.of(1e4 * scores, classes, np.ones(len(scores)))
    likeliest = LogisticRegression(C=1e4, tol=1e-8).fit(scores, classes).predict_proba(scores)
    assert_allclose(np.exp(calibration(1e4 * scores)), likeliest, atol=0.02)


def test_scores_that_lean_the_wrong_way_give_the_weighted_shares_of_the_classes():
    classes = np.arange(2000) % 2
    calibration = Calibration.of(-classes[:, None] * 1e-3, classes, 0.5 + classes)
    assert_allclose(np.exp(calibration(np.array([[-1.0], [1.0]]))), [[0.25, 0.75]] * 2, atol=1e-3)


def test_only_columns_that_are_both_unclear_and_weak_are_left_out():
    gains = {"strong": (10, 1), "weak but clear": (0.01, 0.001), "noise": (0.02, 0.02), "unclear": (1, 1)}
    assert needless({name: Importance(*pair, 1) for name, pair in gains.items()}) == ["noise"]
    assert needless({"only": Importance(0, 1, 1)}) == []


def test_a_sample_has_the_rare_classes():
    classes = np.append(np.zeros(10**5, int), [1] * 30)
    rows = sample_rows(Task(classes, None, None, classes, classes), None, np.random.default_rng(0))
    assert np.bincount(classes[rows]).tolist() == [SAMPLE - 30, 30]


def test_the_plot_ranks_the_columns_and_keeps_their_names_as_text(figures):
    names = ["$a$ in $\\b", "_c", "d"]
    ax = rk.plot.relevance(SimpleNamespace(relevance_=[0.3, 0.6, 0.1], feature_names_in_=names), count=2)
    ax.figure.canvas.draw()
    assert [bar.get_width() for bar in sorted(ax.patches, key=lambda bar: -bar.get_y())] == [0.6, 0.3]
    assert [label.get_text() for label in ax.get_yticklabels()] == [" _c", r"\$a\$ in \$\b"]
    with pytest.raises(TypeError, match="after its fit"):
        rk.plot.relevance(object())
