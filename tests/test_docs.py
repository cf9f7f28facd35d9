"""The README, the manual, the demo and the benchmarks all run, with warnings as errors."""

import json
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import jaxrkhs as rk
from bench import coverage, fits, folds, gram, hypotheses, observed, pictures, posterior, scale, waiting
from jaxrkhs.__main__ import main

ROOT = Path(__file__).parents[1]


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
read = lambda page: page.read_text(encoding="utf-8")
blocks = lambda page: re.findall(r"```python\n(.*?)```", read(page), re.DOTALL)
MARKS = {
    "kernels.md": (),
    "api.md": (),
    "pitfalls.md": (),
}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=MARKS.get(page.name, pytest.mark.slow), id=page.stem)
        for page in PAGES
        if blocks(page) and page.name != "examples.md"  # That one needs data, and has its own tests.
    ],
)
def test_code_blocks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    exec("\n".join(blocks(page)), {"__name__": "page"})
    plt.close("all")


def test_links_lead_somewhere():
    slug = lambda heading: re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
    for page in PAGES:
        prose = re.sub(r"```.*?```|`[^`]*`", "", read(page), flags=re.DOTALL)
        for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            assert not anchor or anchor in map(slug, re.findall(r"^#+ (.*)", read(target), re.M)), (
                page,
                anchor,
            )


def test_the_api_page_lists_every_public_name():
    listed = set(re.findall(r"`(?:rk\.)?(\w+)", read(ROOT / "docs/api.md")))
    for module in (rk, rk.losses, rk.penalties, rk.measures, rk.constraints):
        assert set(module.__all__) <= listed


@pytest.mark.slow
def test_the_demo(capsys):
    main()
    output = capsys.readouterr().out
    assert output.count("True") == 3
    assert 0.76 < float(output.split()[-1]) < 0.84


@pytest.mark.slow
def test_the_readmes_pictures(tmp_path, figures):
    pictures.main(["--out", str(tmp_path)])
    assert {path.name for path in tmp_path.iterdir()} == {path.name for path in ROOT.glob("docs/pictures/*")}


@pytest.mark.slow
def test_the_gram_benchmark(tmp_path, monkeypatch):
    monkeypatch.setattr(gram.time, "sleep", lambda _: None)
    monkeypatch.setattr(gram, "bandwidth", lambda: 1e10)  # It reads 24 GB.
    sizes = ["--n", "60", "--d", "6", "--repeats", "1"]
    gram.main([*sizes, "--methods", "jaxrkhs", "vmap", "sklearn", "--out", str(tmp_path)])
    results = json.loads((tmp_path / "gram.json").read_text())["results"]
    assert len(results) == 10
    assert max(row["error"] for row in results) < 1e-5
    assert (tmp_path / "gram.png").stat().st_size


@pytest.mark.slow
def test_the_fit_benchmark_without_its_data(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(fits.datasets, "FOLDER", tmp_path)
    sizes = ["--max-rows", "60", "--repeats", "1", "--peers", "scikit-learn"]
    fits.main(["--problems", "svc", *sizes, "--out", str(tmp_path)])
    ours, theirs = json.loads((tmp_path / "fits.json").read_text())["results"]
    assert ours["data"] == "synthetic magic" and "doi.org" in capsys.readouterr().err
    assert float(ours["objective64"]) <= float(theirs["objective64"]) + ours["gap"]


@pytest.mark.slow
def test_the_benchmark_of_observations(tmp_path):
    observed.main(["--n", "40", "--d", "3", "--repeats", "1", "--out", str(tmp_path)])
    dense, ours, *survival = json.loads((tmp_path / "observed.json").read_text())["results"]
    assert float(ours["objective64"]) <= float(dense["objective64"]) + ours["gap"]
    assert [row["converged"] for row in survival] == [True, True]


@pytest.mark.slow
def test_the_benchmarks_of_error_bars_and_tests(tmp_path, one_process):
    def run(module, name, options):
        module.main([*options.split(), "--out", str(tmp_path)])
        return json.loads((tmp_path / f"{name}.json").read_text())["results"]

    _, ours, theirs = run(folds, "folds", "--n 60 --folds 3 --lams 0.01 0.001 2")
    assert float(ours["best_accuracy"]) == pytest.approx(float(theirs["best_accuracy"]), abs=0.02)
    assert min(float(row["coverage"]) for row in run(coverage, "coverage", "--n 60 --draws 3")) > 0.8
    for row in run(posterior, "posterior", "--n 60 --queries 10 --lam 0.001"):
        assert -1e-4 < row["lowest"] <= row["highest"] < 1e-4
    small = "--n 30 --permutations 19 --null-draws 3 --draws 1 --rows 60"
    assert min(row["least_p"] for row in run(hypotheses, "hypotheses-level", small)) >= 0.05


@pytest.mark.slow
def test_the_scale_benchmark(tmp_path):
    scale.main(["--tasks", "logistic", "--n", "50", "--centers", "10", "--out", str(tmp_path)])
    (row,) = json.loads((tmp_path / "scale.json").read_text())["results"]
    assert row["converged"] and row["peak_MB"] > 0


@pytest.mark.slow
def test_the_waiting_benchmark(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("It takes the other version from git.")
    waiting.main(["--before", "HEAD", "--n", "40", "--steps", "1", "--repeats", "1", "--out", str(tmp_path)])
    cached, ours, theirs = json.loads((tmp_path / "waiting.json").read_text())["results"]
    assert cached["value"] == ours["value"] == pytest.approx(theirs["value"], rel=1e-3)
