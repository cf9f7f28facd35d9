"""A model as a JSON document and a list of arrays, and back.

The names of the classes below and of their fields are the file format. A file can name nothing else. To
rename one, raise `archive.VERSION` and translate older documents on reading. An array marked "wide" keeps
float64 in a float32 model.
"""

import collections
import dataclasses
import itertools
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from .. import kernels
from ..core import PyTree, Tensor, count_rows, is_wide, row_spec, to_device
from ..core.checks import require_finite
from ..core.userfunction import UserFunction
from ..inference.conformal.conformal import Conformal
from ..inference.conformal.scores import Margins, Residuals
from ..inference.ensemble import Ensemble
from ..inference.laplace.conditioning import AtPoints, Group, OnCentres
from ..inference.laplace.curvature import Blocks
from ..inference.laplace.posterior import Posterior
from ..kernels import Kernel, Points
from ..kernels.algebra import Power, Product, Scaled, Sum
from ..kernels.explicit import count_features, features
from ..kernels.inputs.padded import Padded, point_shapes
from ..kernels.points import Source, Wide
from ..kernels.transforms import After, Grouped, Normalized, On, _Slice
from ..kernels.user import UserKernel
from ..objectives.penalties import Ball, Norm, Penalty, Ridge
from ..operators.observed.functionals import Functionals, Weights
from ..operators.observed.jets import Sites
from ..operators.observed.stencil import MOST_ORDER
from ..problem import Extras, History, Solution, Status, Tuning
from ..space.derived import Derived
from ..space.explicit import Explicit
from ..space.function import Function
from ..space.stack import Stack
from ..space.trend import Trend, basis_kernel
from .archive import Damaged
from .code import Supply, is_code, numbers_of
from .formula import Formula, as_formula


class UnsavedPenalty(Penalty):
    """Stands for a function Q in a loaded model. Predictions do not need it."""

    def __call__(self, r: jax.Array) -> jax.Array:
        raise TypeError("This model's penalty was a function, which a file does not hold. Use the original.")

    def __repr__(self) -> str:
        return "<function, not saved>"


class SavedTrend(NamedTuple):
    """Stands for a `Trend` in a file."""

    formula: Formula
    like: Points
    beta: Array


# Each is rebuilt by calling its class with its fields, which checks them.
CLASSES: dict[str, Any] = {
    cls.__name__: cls
    for cls in (
        *(getattr(kernels, name) for name in kernels.__all__ if name != "Kernel"),
        *(Sum, Product, Scaled, Power, Normalized, On, After, Grouped, UserKernel),
        *(Ridge, Norm, Ball, UnsavedPenalty),
        *(Solution, History, Tuning, Stack, Function, Points, Source, Wide, Padded),
        *(Explicit, Derived, Sites, Extras, SavedTrend, Formula),
        *(Conformal, Ensemble, Residuals, Margins),
        *(Posterior, Group, AtPoints, OnCentres, Blocks, Functionals, Weights),
    )
}


def encode(model: PyTree) -> tuple[Any, list[np.ndarray]]:
    """The document and its arrays."""
    arrays: list[np.ndarray] = []
    counter = itertools.count()

    def node(value: Any) -> Any:
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, Trend):
            value = SavedTrend(as_formula(value.basis, row_spec(value.like.values)), value.like, value.beta)
        if isinstance(value, jax.Array | np.ndarray):
            arrays.append(np.asarray(value))
            return {"array": len(arrays) - 1} | ({"wide": True} if is_wide(value) else {})
        if is_code(value):
            function = isinstance(value, UserFunction)
            return {"code": next(counter), "function": function, "numbers": node(numbers_of(value))}
        if CLASSES.get(name := type(value).__name__) is type(value):
            return {"class": name, "fields": each(_fields(value))}
        if isinstance(value, Penalty):
            return node(UnsavedPenalty())
        if isinstance(value, dict):
            return {"dict": [node(item) for item in value.items()]}
        if isinstance(value, _Slice):
            return {"slice": node(tuple(value))}
        if isinstance(value, tuple):
            plain = not _is_record(value)
            return [*map(node, value)] if plain else {"record": name, "fields": each(_fields(value))}
        if value is None or isinstance(value, str | int) or (isinstance(value, float) and np.isfinite(value)):
            return value
        raise TypeError(
            f"The model has the column name or key {value!r}, of type {name}. A file holds strings, numbers "
            "and tuples of them; fit on X.rename(columns=str)."
        )

    each = lambda fields: {name.lstrip("_"): node(value) for name, value in fields.items()}
    return node(model), arrays


def _is_record(value: tuple[Any, ...]) -> bool:
    return hasattr(value, "_fields")


def _fields(value: Any) -> dict[str, Any]:
    names = value._fields if _is_record(value) else [field.name for field in dataclasses.fields(value)]
    return {name: getattr(value, name) for name in names}


def decode(document: Any, arrays: list[np.ndarray], supply: Supply) -> Any:
    """The model in the working precision."""
    unused = dict(enumerate(arrays))  # Each is taken once, so a small file cannot fill the memory.
    records: dict[Any, Any] = {}

    def node(value: Any) -> Any:
        if not isinstance(value, dict):
            return tuple(map(node, value)) if isinstance(value, list) else value
        if "array" in value:
            array = unused.pop(value["array"])
            if value.get("wide") and is_wide(array):
                return array
            return to_device(array, None if array.dtype.kind == "f" else array.dtype)
        if "dict" in value:
            return dict(node(value["dict"]))
        if "slice" in value:
            return slice(*node(value["slice"]))
        if "code" in value:
            return supply.part(value["code"], value["function"], node(value["numbers"]))
        fields = each(value["fields"])
        if "record" in value:
            key = value["record"], tuple(fields)
            return records.setdefault(key, collections.namedtuple(*key))(**fields)
        if value["class"] not in CLASSES:
            raise Damaged(f"it names {value['class']!r}, which is no part of a model")
        return _BUILDERS.get(value["class"], CLASSES[value["class"]])(**fields)

    each = lambda fields: {name: node(value) for name, value in fields.items()}
    return node(document)


def _function(kernel: Kernel, alpha: Tensor, points: Points) -> Function:
    values, remainder, source = points
    for leaf in jax.tree.leaves((values, remainder)):
        require_finite(np.asarray(leaf), "centers")
    shapes = lambda tree: jax.tree.map(np.shape, tree)
    if (
        {len(leaf) for leaf in jax.tree.leaves(values)} != {count_rows(values) or None}
        or (remainder is not None and shapes(remainder) != shapes(values))
        or not isinstance(source, Source)
    ):
        raise Damaged("its centres do not fit together")
    return Function(kernel, points, alpha)


def _explicit(kernel: Kernel, alpha: Array, points: Points, weights: Array) -> Explicit:
    f = _function(kernel, np.zeros(alpha.shape), points)
    require_finite(np.asarray(alpha), "alpha")
    require_finite(np.asarray(weights), "weights")
    return Explicit(f.kernel, points, alpha, weights if points.is_wide else to_device(weights))


def require_matching_weights(f: Explicit) -> None:
    """The kernel must be frozen, since its maps decide how many features it has."""
    count = count_features(f.kernel, f._points.values) or None
    if f._weights.shape != (count, *f.alpha.shape[1:]):
        raise Damaged("its weights do not fit its kernel")


def _derived(kernel: Kernel, alpha: Array, points: Points, derivatives: PyTree) -> Derived:
    f = _function(kernel, alpha, points)
    for sites, weights in derivatives:
        if not set(weights) == set(sites.points) <= set(range(1, MOST_ORDER + 1)):
            raise Damaged("its derivatives are not of the orders that a model can have")
        for order, own in weights.items():
            _function(kernel, own.reshape(len(own), -1), sites.points[order])
            shapes = {
                point_shapes(each) for each in (points.values, sites.points[order].values, sites.directions)
            }
            if len(shapes) > 1 or own.shape[1:] != (alpha[0].size, sites.width**order):
                raise Damaged("its derivatives do not fit together")
    return Derived(f.kernel, points, f.alpha, derivatives)


def _trend(formula: Formula, like: Points, beta: Array) -> Trend:
    kernel = basis_kernel(formula)._bound(row_spec(like.values))
    require_finite(np.asarray(beta), "beta")
    if beta.shape[:1] != jax.eval_shape(features, kernel, like.values).shape[1:]:
        raise Damaged("its coefficients do not fit its basis")
    return Trend(kernel, like, beta)


def _solution(status: Array, extras: Extras | None = None, proved: Any = None, **fields: Any) -> Solution:
    """Format 1 has no `extras`, and formats 1 and 2 have no `proved`."""
    solution = Solution(_status=status, _extras=extras, _proved=proved, **fields)
    single = (getattr(solution, name) for name in ("lam", "norm", "objective", "gap", "converged", "steps"))
    outputs = {solution.intercept.shape, solution.function.alpha.shape[1:], solution.beta.shape[1:]}
    if any(leaf.shape for leaf in (status, solution.proved, *single)) or len(outputs) > 1:
        raise Damaged("its fields do not fit together")
    Status(int(status))
    require_finite(np.asarray(solution.intercept)[None], "intercept")
    return solution


def _error_bars(cls: type, solution: Solution, **fields: Any) -> Any:
    names = {field.name.lstrip("_"): field.name for field in dataclasses.fields(cls)}
    if not isinstance(solution, Solution) or any(np.isnan(leaf).any() for leaf in jax.tree.leaves(fields)):
        raise Damaged("its error bars are not numbers")
    return cls(solution, **{names[name]: value for name, value in fields.items()})


_BUILDERS: dict[str, Any] = {"Function": _function, "Explicit": _explicit, "Solution": _solution}
_BUILDERS |= {"Derived": _derived, "SavedTrend": _trend}
_BUILDERS |= {cls.__name__: partial(_error_bars, cls) for cls in (Conformal, Posterior)}
