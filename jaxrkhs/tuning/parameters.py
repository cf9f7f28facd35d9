"""The hyperparameters that are being learnt, as one unconstrained vector θ."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from ..core import callers_dtype, retyped, to_device, with_leaves
from ..core.checks import as_numeric
from ..core.times import DURATION
from ..kernels.parameters import describe
from ..objectives.penalties import Custom
from ..problem import Problem


class Parameter(NamedTuple):
    name: str
    leaf: int  # Among the problem's.
    shape: tuple[int, ...]
    positive: bool  # If so, θ holds its logarithm.
    entries: slice  # Of θ.


class Parameters:
    def __init__(
        self, problem: Problem, loss_leaves: Mapping[str, int], freeze: list[str], bounds: object
    ) -> None:
        """`loss_leaves` gives, by name, the positions in the loss's parameters that are to be learnt."""
        self.problem, leaves = problem, jax.tree.leaves(problem)
        numbered = jax.tree.unflatten(jax.tree.structure(problem), range(len(leaves)))
        found: dict[str, tuple[int, bool]] = {}
        for j, (kernel, numbers) in enumerate(
            zip(problem.design.kernels, numbered.design.kernels, strict=True)
        ):
            for leaf, i in zip(describe(kernel), jax.tree.leaves(numbers), strict=True):
                if not leaf.fixed and leaf.value.dtype.kind == "f":
                    found[f"{j}." * problem.design.listed + leaf.name] = i, leaf.sign is not None
        extra = {f"loss.{name}": numbered.loss.terms[0].parameters[i] for name, i in loss_leaves.items()}
        if not isinstance(problem.penalty, Custom):
            extra["penalty"] = jax.tree.leaves(numbered.penalty)[0]
        if clash := set(found) & set(extra):
            raise ValueError(f"The kernel has a parameter named {clash.pop()!r}, as has the fit. Rename it.")
        is_positive = lambda i: bool(np.all(np.asarray(leaves[i]) > 0))
        found |= {name: (i, name == "penalty" or is_positive(i)) for name, i in extra.items()}

        held = {name for given in freeze for name in _match(given, found, "freeze")}
        self.parameters, self.size = list[Parameter](), 0
        for name, (i, positive) in found.items():
            if name in held:
                continue
            if positive and not is_positive(i):
                raise ValueError(
                    f"{name} is 0, and is learnt on a log scale. Start above 0, or pass freeze=[{name!r}]."
                )
            entries = slice(self.size, self.size + leaves[i].size)
            self.parameters.append(Parameter(name, i, leaves[i].shape, positive, entries))
            self.size += leaves[i].size
        if not self.parameters:
            raise ValueError("Every parameter is frozen, so there is nothing to tune. Call rk.fit instead.")
        self.moving = tuple(parameter.leaf for parameter in self.parameters)
        self.logarithmic = np.concatenate([np.full(math.prod(k.shape), k.positive) for k in self.parameters])
        self.low, self.high = self._limits(bounds, found)

    def _limits(self, bounds: object, names: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
        if not isinstance(bounds := {} if bounds is None else bounds, Mapping):
            raise TypeError(f"bounds is {bounds!r}. Pass a dict, such as {{'lengthscale': (0.1, 10)}}.")
        far = np.where(self.logarithmic, 0.45 * np.log(float(np.finfo(callers_dtype()).max)), np.inf)
        low, high = -far, far.copy()
        for given, pair in bounds.items():
            for own in (k for k in self.parameters if k.name in _match(given, names, "bounds")):
                try:
                    ends = zip(pair, (-np.inf, np.inf), strict=True)
                    limits = (
                        as_numeric(default if v is None else v, given, DURATION).astype(float)
                        for v, default in ends
                    )
                    least, most = (np.broadcast_to(v, own.shape).ravel() for v in limits)
                except (TypeError, ValueError):
                    least = most = np.array(np.nan)
                if not np.all((least <= most) & ((most > 0) | (not own.positive))):
                    raise ValueError(
                        f"bounds[{given!r}] is {pair!r}. Pass (low, high), with low ≤ high and None for no "
                        "limit; a positive parameter needs high > 0."
                    )
                least, most = (np.log(np.maximum(v, 1e-300)) if own.positive else v for v in (least, most))
                reach = far[own.entries]
                low[own.entries], high[own.entries] = (np.clip(v, -reach, reach) for v in (least, most))
        return low, high

    def encode(self, problem: Problem) -> np.ndarray:
        leaves = jax.tree.leaves(problem)
        theta = np.concatenate([np.asarray(leaves[i], float).ravel() for i in self.moving])
        return self.clip(np.log(theta, where=self.logarithmic, out=theta))

    def clip(self, theta: np.ndarray) -> np.ndarray:
        """Entries beyond the hyperparameters' own are free."""
        return np.concatenate([np.clip(theta[: self.size], self.low, self.high), theta[self.size :]])

    def _natural(self, theta: np.ndarray) -> np.ndarray:
        own = np.array(theta[: self.size], float)
        return np.exp(own, where=self.logarithmic, out=own)

    def values(self, theta: np.ndarray) -> dict[str, Array]:
        natural = self._natural(theta)
        return {k.name: to_device(natural[k.entries].reshape(k.shape)) for k in self.parameters}

    def decode(self, theta: np.ndarray) -> Problem:
        return with_leaves(retyped(self.problem), self.moving, list(self.values(theta).values()))

    def pull_back(self, theta: np.ndarray, gradients: Sequence[Array]) -> np.ndarray:
        """The gradient in θ, from those in the hyperparameters' values."""
        flat = np.concatenate([np.asarray(gradient, float).ravel() for gradient in gradients])
        return flat * np.where(self.logarithmic, self._natural(theta), 1)


def _match(given: str, names: Iterable[str], argument: str) -> list[str]:
    """The parameter of that name, or all those under it."""
    if not (matches := [name for name in names if f"{name}.".startswith(f"{given}.")]):
        raise ValueError(f"{argument} names {given!r}, but the parameters are {list(names)}.")
    return matches
