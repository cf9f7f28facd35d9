"""A model as a JSON document and a list of arrays, and back.

The names of the classes below and of their fields are the file format. A file can name nothing else. To
rename one, raise `archive.VERSION` and translate older documents on reading.
"""

import collections
import dataclasses
import itertools
from typing import Any

import jax
import numpy as np

from ..core.arrays import count_rows, to_device
from ..core.checks import require_finite
from ..core.userfunction import UserFunction
from ..kernels.algebra import Power, Product, Scaled, Sum
from ..kernels.graphs import WeisfeilerLehman
from ..kernels.padded import Padded
from ..kernels.points import Points, Source
from ..kernels.standard import (
    RBF,
    Brownian,
    Constant,
    Laplacian,
    Linear,
    Matern,
    Periodic,
    Polynomial,
    RationalQuadratic,
)
from ..kernels.strings import KmerSpectrum, WeightedDegree
from ..kernels.transforms import After, Normalized, On, _Slice
from ..kernels.user import Precomputed, UserKernel
from ..objectives.penalties import Ball, Norm, Penalty, Ridge
from ..solvers.solution import History, Solution, Status, Tuning
from ..space.function import Function, Stack
from .archive import Damaged
from .code import Supply, is_code, numbers_of


class UnsavedPenalty(Penalty):
    """Stands for a function Q in a loaded model. Predictions do not need it."""

    def __call__(self, r: jax.Array) -> jax.Array:
        raise TypeError("This model's penalty was a function, which a file does not hold. Use the original.")

    def __repr__(self) -> str:
        return "<function, not saved>"


# Each is rebuilt by calling its class with its fields, which checks them.
CLASSES: dict[str, Any] = {
    cls.__name__: cls
    for cls in (
        *(RBF, Matern, RationalQuadratic, Periodic, Laplacian, Linear, Polynomial, Brownian, Constant),
        *(Precomputed, KmerSpectrum, WeightedDegree, WeisfeilerLehman),
        *(Sum, Product, Scaled, Power, Normalized, On, After, UserKernel),
        *(Ridge, Norm, Ball, UnsavedPenalty),
        *(Solution, History, Tuning, Stack, Function, Points, Source, Padded),
    )
}


def encode(model: Any) -> tuple[Any, list[np.ndarray]]:
    arrays: list[np.ndarray] = []
    counter = itertools.count()

    def node(value: Any) -> Any:
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, jax.Array | np.ndarray):
            arrays.append(np.asarray(value))
            return {"array": len(arrays) - 1}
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
            return (
                {"record": name, "fields": each(_fields(value))} if _is_record(value) else [*map(node, value)]
            )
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


def _function(kernel: Any, alpha: Any, points: Points) -> Function:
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


def _solution(status: Any, **fields: Any) -> Solution:
    solution = Solution(_status=status, **fields)
    single = (getattr(solution, name) for name in ("lam", "norm", "objective", "gap", "converged", "steps"))
    if any(leaf.shape for leaf in (status, *single)) or solution.intercept.shape != solution.alpha.shape[1:]:
        raise Damaged("its fields do not fit together")
    Status(int(status))
    require_finite(np.asarray(solution.intercept)[None], "intercept")
    return solution


_BUILDERS: dict[str, Any] = {"Function": _function, "Solution": _solution}
