"""The gap bounds the excess of any point whatever, and closes at the optimum."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrkhs.core.arrays import to_device
from jaxrkhs.problem.certificate import certify
from jaxrkhs.problem.iterate import tighten
from tests.helpers import CASES, rbf, sample
from tests.problem.problems import BASES, LAM, X, least, solver


@pytest.mark.parametrize("basis", BASES)
@pytest.mark.parametrize("name", ["squared", "pinball", "logistic"])
def test_the_gap_bounds_the_excess_at_any_distance_from_the_optimum(name, basis, dtype):
    case, B, rng, eps = CASES[name], BASES[basis], np.random.default_rng(0), np.finfo(dtype).eps
    y = sample(case.targets, 64)[1].astype(float)
    ridge, best = solver(case.loss, y, B), least(lambda f: case.convex(y, f), B)
    point = ridge.solve(LAM, None, ridge.goals).best.point
    for size in (0, 1e-4, 1e-2, 1):
        alpha, beta = (np.asarray(v + size * (v != 0) * rng.normal(size=v.shape), dtype) for v in point)
        found = certify(ridge.at(LAM), to_device(alpha), to_device(beta))
        Ka = rbf(X) @ alpha
        exact = np.mean(case.loss(y, Ka + B @ beta)) + LAM * alpha @ Ka
        assert_allclose(found.objective, exact, rtol=64 * eps)
        assert exact - best <= found.gap + max(8 * eps, 1e-10) * exact
        assert found.gap <= (1.001 * exact if size else 300 * max(eps, 1e-10) * exact)


def test_at_zero_the_gap_of_a_linear_loss_is_its_whole_excess(dtype):
    y = sample(n=64)[1].astype(float)
    problem = solver(lambda y, f: -y * f, y, BASES["none"]).at(LAM)
    assert_allclose(certify(problem, *problem.zero).gap, y @ rbf(X) @ y / (4 * LAM * 64**2), rtol=1e-4)


def test_a_borrowed_bound_keeps_its_margin_for_rounding():
    ridge = solver(CASES["squared"].loss, sample(n=64)[1].astype(float), BASES["none"])
    problem, best = ridge.at(LAM), ridge.solve(LAM, None, ridge.goals).best
    zero = certify(problem, *problem.zero)
    borrowed = tighten(zero, best._replace(margin=zero.margin + 1))
    assert borrowed.gap < zero.gap and borrowed.margin == zero.margin + 1
