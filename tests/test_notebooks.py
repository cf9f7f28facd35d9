"""The notebooks run with warnings as errors, their prose agrees with the numbers, and their set-up works."""

import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxrkhs as rk

FOLDER = Path(__file__).parents[1] / "notebooks"
NAMES = ["beyond_values_at_points", "learning_the_kernel", "timing", "tour_of_the_space", "your_own_loss"]
WHEEL = "jaxrkhs-0.1.0-py3-none-any.whl"


def code_cells(name):
    cells = json.loads((FOLDER / f"{name}.ipynb").read_text(encoding="utf-8"))["cells"]
    return [cell | {"source": "".join(cell["source"])} for cell in cells if cell["cell_type"] == "code"]


def test_the_notebooks_share_their_set_up_and_hold_no_outputs():
    assert sorted(path.stem for path in FOLDER.glob("*.ipynb")) == NAMES
    assert len({code_cells(name)[0]["source"] for name in NAMES}) == 1
    assert not any(cell["outputs"] or cell["execution_count"] for name in NAMES for cell in code_cells(name))


@pytest.mark.slow
def test_with_the_cache_cell_a_second_process_compiles_nothing(tmp_path):
    (lines,) = {cell["source"] for name in NAMES for cell in code_cells(name)[1:2]}
    assert lines in (FOLDER.parent / "docs/fitting.md").read_text(encoding="utf-8")
    script = f"""{lines}
import numpy as np, jaxrkhs as rk
jax.monitoring.register_event_listener(lambda event, **_: print(event))
assert rk.fit(rk.RBF(), np.arange(9), np.arange(9) % 3, loss=rk.losses.Absolute(), penalty=0.1).converged
"""
    first, second = (subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path) for _ in range(2))
    assert second.count(b"cache_hits") >= first.count(b"cache_misses") > 10
    assert b"cache_misses" not in second


@pytest.fixture
def set_up(monkeypatch, tmp_path):
    """Runs the first cell where some packages are missing, and returns what it asks pip to install."""

    def run(*, missing=("jaxrkhs",), source="", files=(), folder=".", error=""):
        for age, file in enumerate(files):
            (path := tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            os.utime(path, (age, age))
        monkeypatch.chdir(tmp_path / folder)
        asked = []

        def pip(command, **_):
            assert command[:4] == [sys.executable, "-m", "pip", "install"]
            asked.extend(argument.removeprefix(f"{tmp_path}{os.sep}") for argument in command[4:])
            return SimpleNamespace(returncode=int(bool(error)), stdout="", stderr=error)

        # A clone beside the notebook passes for a namespace package, which has a spec but no origin.
        absent = lambda name: SimpleNamespace(origin=None) if (tmp_path / name).is_dir() else None
        found = lambda name: absent(name) if name in missing else SimpleNamespace(origin=name)
        with monkeypatch.context() as patch:
            patch.setattr(subprocess, "run", pip)
            patch.setattr(importlib.util, "find_spec", found)
            patch.setattr(importlib.metadata, "version", lambda name: "7")
            exec(code_cells(NAMES[0])[0]["source"].replace('SOURCE = ""', f"SOURCE = {source!r}"), {})
        return asked

    return run


def test_set_up_installs_nothing_that_is_there_and_prints_the_device(set_up, capsys):
    assert set_up(missing=(), files=[WHEEL]) == []
    assert f"JAX {jax.__version__}, on {jax.devices()[0].device_kind}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("situation", "wanted"),
    [
        ({"source": "https://example.invalid/rk", "files": [WHEEL]}, "git+https://example.invalid/rk"),
        ({"source": "git+ssh://example.invalid/rk@main"}, "git+ssh://example.invalid/rk@main"),
        ({"source": f"https://example.invalid/{WHEEL}"}, f"https://example.invalid/{WHEEL}"),
        ({"source": "drive/rk"}, "drive/rk"),
        ({"files": ["jaxrkhs-0.2.0-py3-none-any.whl", WHEEL, WHEEL.replace(".whl", " (1).whl")]}, WHEEL),
        ({"files": ["jaxrkhs/jaxrkhs/py.typed"]}, "jaxrkhs"),
        ({"files": ["rk/jaxrkhs/py.typed", "rk/notebooks/a.ipynb"], "folder": "rk/notebooks"}, "rk"),
        ({"missing": ["matplotlib"]}, "matplotlib"),
    ],
)
def test_set_up_finds_the_source_and_keeps_jax(set_up, situation, wanted):
    assert set_up(**situation) == [wanted, "jax==7", "jaxlib==7", "numpy==7"]


def test_set_up_in_an_empty_environment_pins_nothing(set_up):
    missing = ["jaxrkhs", "matplotlib", "jax", "jaxlib", "numpy"]
    assert set_up(missing=missing, files=[WHEEL]) == ["matplotlib", WHEEL]


def test_set_up_says_why_it_failed(set_up):
    with pytest.raises(RuntimeError, match="Set SOURCE or upload a wheel"):
        set_up()
    with pytest.raises(RuntimeError, match=r"while keeping \['jax==7'.*\nconflicting dependencies"):
        set_up(files=[WHEEL], error="conflicting dependencies")


@pytest.fixture
def run(figures, monkeypatch, tmp_path):
    """Runs a notebook, and returns its variables and the axes of each figure that it shows."""
    shown = []
    monkeypatch.chdir(tmp_path)

    def show():
        plt.gcf().canvas.draw()
        shown.append(plt.gcf().axes)
        plt.close()

    def run(name):
        variables = {"__name__": name}
        for i, cell in enumerate(code_cells(name)):
            if cell["id"] != "cache":  # It would outlast the test.
                exec(compile(cell["source"], f"{name}, code cell {i}", "exec"), variables)
        return SimpleNamespace(**variables), shown

    monkeypatch.setattr(plt, "show", show)
    yield run
    jax.config.update("jax_enable_x64", False)


def lines(ax):
    return {line.get_label(): np.asarray(line.get_ydata()) for line in ax.lines}


@pytest.mark.slow
@pytest.mark.quick
def test_your_own_loss(run, capsys):
    it, shown = run("your_own_loss")
    assert len(shown) == 6
    truth = np.sin(2 * it.grid)
    miss = lambda values: np.abs(values - truth).mean()
    assert miss(it.absolute(it.grid)) < 0.2 * miss(it.squared(it.grid))
    np.testing.assert_allclose(np.mean(it.y[:, None] < np.asarray(it.bands(it.x)), 0), it.tau, atol=0.02)
    assert miss(it.rate(it.grid) - 1) < 0.1
    assert abs(it.latent(it.grid).max() - 1) < 0.1 and it.naive(it.grid).max() < 0.6
    output = capsys.readouterr().out
    assert "hinge: CONVERGED" in output and "0-1: HEURISTIC, no bound. The result is heuristic" in output
    assert it.errors["0-1"] < 10 and it.errors["hinge"] > 50
    assert all(ax.get_legend().get_window_extent().y1 < ax.bbox.y0 for ax in shown[4][:2])
    gaps = lines(shown[-1][0])
    assert gaps["default"][-1] < 1e-5 and max(gaps["adam"][-1], gaps["lbfgs"][-1]) < 1e-3


@pytest.mark.slow
def test_learning_the_kernel(run):
    it, shown = run("learning_the_kernel")
    assert len(shown) == 3
    noise = it.test_error(it.truth(it.X_test))
    assert it.score(it.sol) < 1.25 * noise and min(map(it.score, it.fits)) > 2.5 * noise
    short, long, *useless = np.asarray(it.sol.kernel.lengthscale)
    assert 2 * short < long < 4 and min(useless) > 8
    assert np.abs(it.cycle(it.future) - np.sin(2 * np.pi * it.future / 1.3)).max() < 0.2
    assert it.slopes[0] > 0 > max(it.slopes[2:])


@pytest.mark.slow
def test_timing(run, capsys):
    it, shown = run("timing")
    assert len(shown) == 2
    assert lines(shown[0][0]).keys() == {"rk.gram", "nested vmap"}
    assert capsys.readouterr().out.count("CONVERGED") == 2
    assert it.sol.status == rk.Status.RESTRICTED and len(it.sol.alpha) == it.centers


def test_timing_sizes_follow_the_memory_of_a_gpu():
    for gigabytes, n in ((1, 4096), (11.8, 24_576), (100, 40_960)):
        gpu = SimpleNamespace(platform="gpu", memory_stats=lambda size=gigabytes: {"bytes_limit": size * 1e9})
        variables = {"np": np, "jax": SimpleNamespace(devices=lambda gpu=gpu: [gpu])}
        exec(code_cells("timing")[2]["source"], variables)
        assert variables["n"] == n and 4 * n**2 <= gigabytes * 1e9 / 4


@pytest.mark.slow
def test_tour_of_the_space(run, capsys):
    it, shown = run("tour_of_the_space")
    assert len(shown) == 5
    np.testing.assert_allclose(it.in_plane(it.X), it.in_features(it.features), atol=1e-6)
    for ax, apart in zip(shown[1], (2.0, 1.0, 0.3), strict=True):
        inverse = np.linalg.inv(np.exp(-(apart**2) * (1 - np.eye(2)) / 2))
        draws, ellipse = (np.sum(line.get_xydata() @ inverse * line.get_xydata(), 1) for line in ax.lines[:2])
        assert draws.max() <= 1 and np.allclose(ellipse, 1)
    output = capsys.readouterr().out
    assert "‖x²‖² = 1.333" in output and "The norm of a step: inf" in output
    errors = lines(shown[3][1])
    assert errors["Matérn 3/2"][0] < 0.1 * errors["cubic"][0]
    falling, fixed, cubic = lines(shown[4][0]).values()
    assert np.all(np.diff(falling) < 0) and 10 * falling[-1] < min(fixed[-1], cubic[-1])


@pytest.mark.slow
def test_beyond_values_at_points(run):
    it, shown = run("beyond_values_at_points")
    assert len(shown) == 9
    points = it.plane.reshape(-1, 2)
    assert np.abs(it.field(points) - it.energy(points.T)).max() < 0.2 and np.abs(it.error).max() < 1e-4
    assert np.diff(it.free(it.grid)).min() < -1e-2 and it.rising.function.gradient(it.grid).min() > -1e-6
    assert np.diff(it.separate(it.grid)).min() < -1e-2 and np.diff(it.ordered(it.grid)).min() > -1e-6
    assert np.corrcoef(it.rank(it.grid), it.utility(it.grid))[0, 1] > 0.98
    assert np.abs(it.smooth(it.grid) - np.sin(5 * it.grid)).max() < 0.1 and abs(it.trend.beta[0] - 2) < 0.3
    assert np.corrcoef(it.hazard(it.grid), it.grid**2)[0, 1] > 0.95
    assert 0 < np.mean(it.support(it.cloud) @ np.array([1, -1]) < -1e-6) <= it.nu
