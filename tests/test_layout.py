"""The package has the layers that docs/architecture.md lists, and no import cycle."""

import ast
import graphlib
import importlib.util
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
LAYERS = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs/architecture.md").read_text(encoding="utf-8"), re.M)
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text(encoding="utf-8"))
    for path in (ROOT / "jaxrkhs").rglob("*.py")
}


def imports(module):
    """The package's own modules that this one imports, within functions too."""
    names = []
    for node in ast.walk(SOURCES[module]):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            source = "." * node.level + (node.module or "")
            source = importlib.util.resolve_name(source, module.rpartition(".")[0])
            names += [f"{source}.{alias.name}" for alias in node.names]
    homes = lambda name: (name, f"{name}.__init__", (up := name.rpartition(".")[0]), f"{up}.__init__")
    return {next((home for home in homes(name) if home in SOURCES), None) for name in names} - {None}


def layer(module):
    """The files at the top export the public names, and so come last."""
    return LAYERS.index(module.split(".")[1]) if module.count(".") > 1 else len(LAYERS)


def test_the_manual_lists_every_folder():
    assert sorted(LAYERS) == sorted({module.split(".")[1] for module in SOURCES if module.count(".") > 1})


def test_each_layer_imports_only_from_those_above():
    assert not [(module, own) for module in SOURCES for own in imports(module) if layer(own) > layer(module)]


def test_linear_algebra_and_losses_know_nothing_of_kernels():
    for module in (name for name in SOURCES if name.split(".")[1] in ("linalg", "objectives")):
        allowed = {"core", "reading", module.split(".")[1]}
        assert {own.split(".")[1] for own in imports(module)} <= allowed, module


def test_there_is_no_import_cycle():
    graphlib.TopologicalSorter({module: imports(module) for module in SOURCES}).prepare()


def test_only_core_asks_whether_a_value_is_a_tracer():
    asking = {module for module, tree in SOURCES.items() if "Tracer'" in ast.dump(tree)}
    assert {module.split(".")[1] for module in asking} == {"core"}


def test_each_test_has_a_case_that_ci_runs(only_full):
    assert only_full == []
