"""What lets pickles of earlier releases load."""

import importlib
import sys
import types
from typing import Any

import jax

# A pickle names each class by the module that it was in.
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


def _restore_shape(spec: jax.ShapeDtypeStruct, state: tuple[None, dict[str, Any]]) -> None:
    """What `pickle` does by default, but passing over empty fields that only another JAX has.

    A pickled function holds the shapes of its inputs as this class, whose fields JAX changed in 0.8, 0.10
    and 0.11. In the pickles of 0.1.0 no code of ours runs before they are read, so the class must cope.
    """
    jax.ShapeDtypeStruct.__init__(spec, state[1]["shape"], state[1]["dtype"])
    for name, value in state[1].items():
        if name in spec.__slots__ or value is not None:
            object.__setattr__(spec, name, value)


if not hasattr(jax.ShapeDtypeStruct, "__setstate__"):
    jax.ShapeDtypeStruct.__setstate__ = _restore_shape  # type: ignore[attr-defined]
