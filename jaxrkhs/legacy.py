"""Where the classes in old pickles now live. A pickle names each class by the module that it was in."""

import importlib
import sys
import types

_MOVES = {
    "kernels.graphs.WeisfeilerLehman": "kernels.inputs.graphs.WeisfeilerLehman",
    "kernels.padded.Padded": "kernels.inputs.padded.Padded",
    "kernels.standard.Constant": "kernels.algebra.Constant",
    "kernels.strings.KmerSpectrum": "kernels.inputs.strings.KmerSpectrum",
    "kernels.strings.WeightedDegree": "kernels.inputs.strings.WeightedDegree",
    "linalg.eigen.Scaled": "space.spectral.WeightedGram",
    "solvers.solution.History": "problem.solution.History",
    "solvers.solution.Solution": "problem.solution.Solution",
    "solvers.solution.Status": "problem.solution.Status",
    "solvers.solution.Tuning": "problem.solution.Tuning",
    "space.function.Stack": "space.stack.Stack",
}

for _paths in _MOVES.items():
    (_old, _name), (_new, _now) = (f"jaxrkhs.{path}".rsplit(".", 1) for path in _paths)
    _class = getattr(importlib.import_module(_new), _now)
    setattr(sys.modules.setdefault(_old, types.ModuleType(_old)), _name, _class)
