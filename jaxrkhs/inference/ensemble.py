"""The models of all the folds, kept so that one pass over the kernel evaluates them."""

import dataclasses
from functools import partial
from typing import NamedTuple

import numpy as np

from ..core import Batch, Tensor, callers_dtype, retyped, to_device
from ..problem import Solution
from ..space.explicit import Explicit
from ..space.function import Function, same_values
from ..space.stack import Stack, parts_of
from ..space.wide import kept_wide


class Member(NamedTuple):
    function: Function | Stack
    intercept: np.ndarray
    beta: np.ndarray


class Ensemble(NamedTuple):
    """It has no kernel and no basis of its own, and takes those of the fit to all the rows."""

    functions: tuple[tuple[Function, ...], ...]  # For each kernel. Their outputs come member by member.
    intercept: Tensor  # (members, outputs), beyond that of the fit to all the rows.
    beta: Tensor  # (p, members × outputs).

    @classmethod
    def of(cls, members: list[Member], solution: Solution) -> "Ensemble":
        """The members have the working precision, and are held as the solution is."""
        held = (
            kept_wide if parts_of(solution.function)[0]._is_wide else partial(retyped, dtype=callers_dtype())
        )
        functions = zip(*(parts_of(member.function) for member in members), strict=True)
        level = np.stack([np.ravel(member.intercept - np.asarray(solution.intercept)) for member in members])
        beta = np.hstack([member.beta.reshape(-1, level.shape[1]) for member in members])
        return cls(*held((tuple(map(_merged, functions)), to_device(level), to_device(beta))))

    def __call__(self, solution: Solution, X: Batch) -> np.ndarray:
        """The predictions in float64, of shape (points, members, outputs)."""
        (count, outputs), parts = self.intercept.shape, []
        for f, own in zip(parts_of(solution.function), self.functions, strict=True):
            points = f._query(X)
            values = np.column_stack([g._with(f.kernel, g._points, g.alpha)._values(points) for g in own])
            parts.append(values.reshape(len(values), count, -1))
        total = np.concatenate(parts, 2, dtype=float) + np.asarray(self.intercept)
        if trend := solution._trend:
            total += np.asarray(dataclasses.replace(trend, beta=self.beta)(X)).reshape(total.shape)
        return total + np.asarray(solution.intercept, float).reshape(outputs)


def _merged(functions: tuple[Function, ...]) -> tuple[Function, ...]:
    """Without their kernel; and as one, if they differ only in α."""
    points = functions[0]._points
    if all(type(f) is Explicit for f in functions):
        each = zip(*((f.alpha, f._weights) for f in functions), strict=True)  # type: ignore[attr-defined]
        return (Explicit(None, points, *(to_device(np.column_stack(own)) for own in each)),)  # type: ignore[arg-type]
    if all(type(f) is Function and same_values(f._points, points) for f in functions):
        return (Function(None, points, np.column_stack([f.alpha for f in functions])),)
    return tuple(f._with(None, f._points, f.alpha) for f in functions)  # type: ignore[arg-type]
