"""Long work shows progress to a person and to nobody else, and can be interrupted."""

import io
import re
import sys
import threading
import time
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrkhs as rk
from jaxrkhs.core import progress
from jaxrkhs.solvers import loop, pace
from jaxrkhs.solvers.newton import linear, method
from tests.helpers import N, pinball, rbf, sample, squared

X, y, _ = sample()


class Terminal(io.StringIO):
    def isatty(self):
        return True


OutStream = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})


@pytest.mark.parametrize(("stream", "shown"), [(Terminal, True), (OutStream, True), (io.StringIO, False)])
def test_the_clock_runs_during_a_long_step_if_someone_watches(monkeypatch, stream, shown):
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setattr(progress, "DELAY", 0.03)
    deadline = time.monotonic() + (20 if shown else 0.3)
    with progress.progress_bar(None, None, "preparing K"):
        while not sys.stderr.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
    assert ("preparing K: 00:" in sys.stderr.getvalue()) == shown


@pytest.mark.parametrize("asked", [None, False])
def test_short_or_unwanted_bars_stay_hidden(monkeypatch, asked):
    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(progress, "DELAY", 0.0 if asked is False else 1000.0)
    with progress.progress_bar(asked, "steps") as bar:
        bar.update()
    assert sys.stderr.getvalue() == ""


@pytest.mark.parametrize(
    ("work", "name", "unit"),
    [
        (lambda **more: rk.fit(rk.RBF(), X, y, penalty=1e-2, **more), "fit", "steps"),
        (lambda **more: rk.path(rk.RBF(), X, y, penalties=[1e-1, 1e-2], **more), "fit", "penalties"),
        (lambda **more: rk.tune(rk.RBF(), X, y, penalty=1e-2, max_steps=1, **more), "tune", "steps"),
    ],
    ids=["fit", "path", "tune"],
)
def test_a_bar_says_that_it_is_compiling_until_it_has_a_step_to_count(capsys, work, name, unit):
    work(loss=squared, progress=True)
    frames = [frame.strip() for frame in re.split("[\r\n]", capsys.readouterr().err) if frame.strip()]
    assert frames[0].startswith(f"{name}: compiling") and re.match(rf"fit: [1-9]\d* {unit}", frames[-1])
    assert not any(f": 0 {unit}" in frame for frame in frames)


def test_a_bar_that_ends_without_a_step_no_longer_says_that_it_is_compiling(capsys):
    with progress.progress_bar(True, "steps"):
        pass
    assert "compiling" not in capsys.readouterr().err.split("\r")[-1]


def coupled(y, f):
    return jnp.logaddexp(f[0], f[1]) - jnp.where(y > 0, f[0], f[1])


# A small budget or a sample of the rows leaves a weak preconditioner, and steps of many products.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("n", "options"),
    [
        (N, {"loss": pinball, "memory": 4 * N * N}),
        (2200, {"loss": squared, "centers": 60}),
        (N, {"loss": coupled, "outputs": 2, "memory": 4 * N * N}),
    ],
)
def test_a_fit_in_stages_is_the_same_fit(monkeypatch, request, n, options):
    X, y, _ = sample(n=n)
    fit = lambda: rk.fit(rk.RBF(0.3), X, y, penalty=1e-3, intercept=True, **options)

    def exact(sol):
        """The objective in float64, for a gap can be smaller than float32's rounding of it."""
        Z, alpha = sol.function.centers, np.asarray(sol.alpha, float)
        f = rbf(X, Z, 0.3) @ alpha + np.asarray(sol.intercept)
        risk = jax.vmap(options["loss"])(y.astype(float), f).mean()
        return risk + 1e-3 * np.sum(alpha * (rbf(Z, Z, 0.3) @ alpha))

    whole, resumed, run = fit(), [], linear.Stage.run
    monkeypatch.setattr(pace, "ENTRIES", 1)
    monkeypatch.setattr(pace, "_SECONDS", 1e-9)
    monkeypatch.setattr(linear.Stage, "run", lambda s, *a: resumed.append(bool(s.progress)) or run(s, *a))
    staged = fit()
    assert any(resumed) and staged.converged and abs(staged.steps - whole.steps) <= 2
    request.getfixturevalue("float64")
    assert abs(exact(staged) - exact(whole)) <= max(staged.gap, whole.gap)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"loss": pinball},
        pytest.param({"loss": pinball, "memory": 4 * N * N}, marks=pytest.mark.slow),
        pytest.param({"loss": pinball, "centers": 10}, marks=pytest.mark.slow),
        pytest.param({"loss": coupled, "outputs": 2}, marks=pytest.mark.slow),
        pytest.param({"loss": pinball, "penalty": rk.penalties.Ball(1.0)}, marks=pytest.mark.slow),
    ],
)
def test_an_accelerator_takes_many_steps_at_once(monkeypatch, options):
    fit = lambda **more: rk.fit(rk.RBF(0.3), X, y, **{"penalty": 1e-3, "intercept": True} | options | more)
    by_host, counts = fit(), []
    monkeypatch.setattr(pace, "is_accelerated", lambda: True)
    monkeypatch.setattr(loop, "advance_bar", lambda _, count, *rest: counts.append(int(count)))
    at_once = fit()
    assert at_once.converged and sum(counts) >= at_once.steps > len(counts)
    assert abs(at_once.objective - by_host.objective) <= max(at_once.gap, by_host.gap)

    # On a device so slow that each step fills its time, every one is reported, and the digits are the same.
    monkeypatch.setattr(pace, "_SECONDS", 1e-9)
    monkeypatch.setattr(pace, "_MOST_STEPS", 1)
    counts.clear()
    np.testing.assert_array_equal(fit().alpha, at_once.alpha)
    assert set(counts) == {1}
    with pytest.warns(rk.ConvergenceWarning, match="max_steps"):
        assert not fit(max_steps=1).converged


@pytest.mark.slow
def test_an_accelerator_takes_a_traced_start(monkeypatch):
    monkeypatch.setattr(pace, "is_accelerated", lambda: True)
    fit = lambda init: rk.fit(rk.RBF(), X, y, loss=squared, penalty=1e-3, init=init).objective
    least = 1e-3 * y @ np.linalg.solve(rbf(X) + len(y) * 1e-3 * np.eye(len(y)), y)
    np.testing.assert_allclose(jax.vmap(fit)(jnp.zeros((2, len(y)))), least, 1e-3)


def test_the_pace_follows_the_clock(monkeypatch):
    clock = iter(np.cumsum([0, 0.001, 0.25, 2.0, 60.0]))
    monkeypatch.setattr(pace, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    own, counts = pace.Pace(4, None), []
    for _ in range(4):
        own.update()
        counts.append(own.count)
    np.testing.assert_allclose(counts, [32, 64, 16, 1], atol=1)


def test_an_interrupted_fit_leaves_nothing_behind(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    fit = lambda **more: rk.fit(rk.RBF(1.0), X, y, loss=pinball, penalty=1e-2, intercept=True, **more)
    before = fit()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(method, "certify", interrupt)
        fit(progress=True)
    assert not any(thread.name.endswith("(tick)") for thread in threading.enumerate())
    np.testing.assert_array_equal(fit().alpha, before.alpha)
