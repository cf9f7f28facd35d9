"""A loss of y·f with the labels 0 and 1 is refused. Losses that ignore some rows on purpose are not."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxrkhs as rk
from jaxrkhs.objectives.probe.labels import require_signed_labels
from jaxrkhs.objectives.recording import record_loss
from tests.helpers import N, hinge, sample

X, Y, W = sample()
LABEL, FLAG = (Y > 0).astype(int), np.arange(N) % 3 > 0
softplus = lambda t: jnp.logaddexp(0, t)


def test_a_fit_names_the_cause_and_the_remedy():
    with pytest.raises(ValueError, match=r"ignores f on every row where y is 0.*np\.where\(y > 0, 1, -1\)"):
        rk.fit(rk.RBF(), X, LABEL, loss=hinge, penalty=1e-2)


@pytest.mark.parametrize(
    ("loss", "y", "outputs"),
    [
        (lambda y, f: softplus(-y * f), Y > 0, None),
        (lambda y, f: (1 - y * f) ** 2, LABEL, None),
        (lambda y, f: 1.0 * (y * f <= 0), LABEL, None),
        (lambda y, f: y["cost"] * jnp.exp(-y["label"] * f), {"cost": W, "label": LABEL}, None),
        (lambda y, f: jnp.sum(hinge(y, f)), np.eye(2)[LABEL], 2),
        (rk.losses.Coupled(lambda y, f: jnp.mean(softplus(-y * f))), LABEL, None),
    ],
    ids=["logistic", "squares", "zero-one", "field", "one-hot", "coupled"],
)
def test_other_losses_of_the_margin_are_refused(loss, y, outputs):
    with pytest.raises(ValueError, match="ignores f on every row"):
        require_signed_labels(record_loss(loss, y, None, N, outputs))


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (lambda y, f: softplus(f) - y * f, LABEL),
        (hinge, np.sign(Y) * FLAG),
        (lambda y, f: y * softplus(-f), FLAG),
        (lambda y, f: jnp.where(y[1] > 0, hinge(y[0], f), 1), (np.ones(N), FLAG)),
        (lambda y, f: (y[0] - y[1] * f) ** 2, (Y, FLAG)),
    ],
    ids=["cross-entropy", "unlabelled", "mask", "flag", "treatment"],
)
def test_rows_may_be_ignored_on_purpose(loss, y):
    require_signed_labels(record_loss(loss, y, None, N, None))
