"""A slice of `python -m bench.certify`."""

import dataclasses

import pytest

from bench import certify, problems

pytestmark = pytest.mark.usefixtures("users_effort")

HARD = {"a ball in float64": 109, "a rounded alpha": 117, "a constant at a kink": 276, "no loss": 410}
HARD |= {"a large objective": 485, "dependent features": 1221, "few points": 1257, "many features": 1270}


@pytest.mark.slow
def test_a_slice_of_the_random_problems(dtype):
    """Those of one shape and with a number as the penalty, since they share their compiled code."""
    drawn = map(problems.draw, range(300))
    seeds = [p.seed for p in drawn if p.penalty == "ridge" and p.X.shape[1] == 2 and len(p.X) <= 64][:40]
    verdicts = list(map(certify.check, seeds))
    assert not any(each.faults for each in verdicts)
    # No α in float64 describes a quadratic on columns this large.
    failed = [problems.draw(each.seed) for each in verdicts if each.status != "CONVERGED"]
    assert len(failed) <= 4 and all(p.kernel == "quadratic" and abs(p.X).max() > 1e3 for p in failed)


def test_too_few_that_converge_fail_the_run():
    good, short = (certify.Verdict(0, status, (), 0.5, True) for status in ("CONVERGED", "PRECISION"))
    assert [certify.summarise("float32", [good] * (100 - k) + [short] * k) for k in (2, 3)] == [True, False]


def test_a_false_certificate_is_caught(monkeypatch):
    fit = problems.Problem.fit
    spoil = lambda sol: dataclasses.replace(sol, intercept=sol.intercept + 1)
    monkeypatch.setattr(problems.Problem, "fit", lambda self: spoil(fit(self)))
    assert certify.check(151).faults == ("gap below the excess", "CONVERGED outside the tolerance")


@pytest.mark.slow
def test_coefficients_whose_error_overflows_the_loss_are_not_certified():
    assert certify.check(4889)[1:3] == ("PRECISION", ())


@pytest.mark.slow
@pytest.mark.parametrize("seed", [2889, 4263])
def test_the_gap_of_a_fit_in_features_covers_its_predictions(seed):
    assert certify.check(seed)[1:3] == ("CONVERGED", ())


@pytest.mark.slow
@pytest.mark.parametrize("seed", [6635, 6849], ids=["a borrowed bound", "a rough alpha"])
def test_the_reported_gap_is_cautious_about(seed):
    assert certify.check(seed).faults == ()


@pytest.mark.slow
@pytest.mark.parametrize("seed", HARD.values(), ids=HARD)
def test_a_fit_converges_with_a_true_gap_despite(seed):
    assert certify.check(seed)[1:3] == ("CONVERGED", ())
