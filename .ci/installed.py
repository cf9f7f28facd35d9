"""Checks on a package that was installed with no extras. The argument is the source folder."""

import importlib
import sys
from pathlib import Path

import jaxrkhs as rk

files = lambda folder: {path.relative_to(folder) for path in folder.rglob("*.py*") if path.suffix != ".pyc"}
installed, source = Path(rk.__file__).parent, Path(sys.argv[1])
assert installed != source and files(installed) == files(source) and (installed / "py.typed").exists()

f = rk.Function(rk.RBF(1.0), [0.0], [1.0])
rk.save("model.rk", f)
assert rk.load("model.rk").at(0.0) == 1

uses = {"sklearn": lambda: importlib.import_module("jaxrkhs.sklearn"), "plots": lambda: rk.plot.fit(f)}
for extra, use in uses.items():
    try:
        use()
    except ImportError as error:
        assert f"[{extra}]" in str(error), error
    else:
        raise AssertionError(f"The extra {extra} is installed, so this checks nothing.")
