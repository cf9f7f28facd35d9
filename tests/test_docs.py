"""The README, the manual, the demo and the benchmarks all run, with warnings as errors."""

import ast
import json
import re
from pathlib import Path

import pytest

from bench import fits, gram, scale
from jaxrkhs.__main__ import main
from tests.helpers import real_data

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param("README.md", marks=pytest.mark.quick),
        "docs/kernels.md",
        *(
            pytest.param(f"docs/{name}.md", marks=pytest.mark.slow)
            for name in ("fitting", "tuning", "scale", "space")
        ),
    ],
)
def test_code_blocks(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {"__name__": "page"})


@pytest.mark.full
def test_the_demo(capsys):
    main()
    output = capsys.readouterr().out
    assert output.count("True") == 3
    assert 0.76 < float(output.split()[-1]) < 0.84


@pytest.mark.full
def test_the_gram_benchmark(tmp_path):
    sizes = ["--n", "300", "--d", "6", "--repeats", "1"]
    gram.main([*sizes, "--methods", "jaxrkhs", "vmap", "sklearn", "--out", str(tmp_path)])
    results = json.loads((tmp_path / "gram.json").read_text())["results"]
    assert len(results) == 10
    assert max(row["error"] for row in results) < 1e-5
    assert (tmp_path / "gram.png").stat().st_size


@pytest.mark.full
def test_the_fit_benchmark(tmp_path):
    real_data("magic")
    fits.main(["--problems", "svc", "--max-rows", "500", "--repeats", "1", "--out", str(tmp_path)])
    ours, theirs = json.loads((tmp_path / "fits.json").read_text())["results"][-2:]
    assert float(ours["objective64"]) <= float(theirs["objective64"]) + ours["gap"]


@pytest.mark.full
def test_the_scale_benchmark(tmp_path):
    scale.main(["--tasks", "logistic", "--n", "3000", "--centers", "50", "--out", str(tmp_path)])
    (row,) = json.loads((tmp_path / "scale.json").read_text())["results"]
    assert row["converged"] and row["peak_MB"] > 0


def test_each_layer_imports_only_from_those_above():
    layers = ["core", "kernels", "linalg", "space", "objectives", "solvers", "tuning"]
    for depth, layer in enumerate(layers):
        allowed = {"core"} if layer == "objectives" else set(layers[:depth])
        for path in (ROOT / "jaxrkhs" / layer).glob("*.py"):
            nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
            imported = {
                n.module.split(".")[0] for n in nodes if isinstance(n, ast.ImportFrom) and n.level == 2
            }
            assert imported <= allowed, path
