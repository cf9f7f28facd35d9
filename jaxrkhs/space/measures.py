"""Measures as points with weights. A continuous one stands in for itself by a quadrature rule."""

import abc
import functools
from typing import Any

import numpy as np
from jax import Array

from ..core import Batch, Numbers, Scalar, Tensor, count_rows, namespace, show, to_device
from ..core.checks import as_count, as_numeric, require_sign
from ..core.errors import TooLargeError
from ..core.times import TIMES
from ..kernels import Kernel, KernelLike, Points, prepare, prepare_like

# Along each axis, by the number of dimensions.
_NODES = {1: 1024, 2: 40, 3: 12, 4: 7}
_MOST_NODES = 10**7


class Measure(abc.ABC):
    """∫ g dμ = Σ_i weights[i] g(points[i])."""

    points: Any

    @abc.abstractmethod
    def _weights(self, n: int) -> Any: ...

    def _prepare(self, kernel: KernelLike, name: str) -> tuple[Kernel, Points, Array]:
        kernel, points = prepare(kernel, self.points, name)
        return kernel, points, to_device(self._weights(count_rows(points.values)))

    def _prepare_like(self, kernel: Kernel, like: Points, name: str, other: str) -> tuple[Points, Array]:
        points = prepare_like(kernel, self.points, like, name, other)
        return points, to_device(self._weights(count_rows(points.values)))


class Counting(Measure):
    """Weight 1 on each point of X. The kernel's operator is the matrix K."""

    def __init__(self, X: Batch) -> None:
        self.points = X

    def _weights(self, n: int) -> np.ndarray:
        return np.ones(n)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({show(self.points):.60})"


class Empirical(Counting):
    """Weight 1/n on each point of X. The kernel's operator is K/n."""

    def _weights(self, n: int) -> np.ndarray:
        return np.full(n, 1 / n)


class Continuous(Measure):
    """A product of one rule along each axis, moved and stretched. `points` has shape (nodesᵈ, d)."""

    def __init__(self, origin: Tensor, scale: Tensor, mass: Scalar, nodes: int | None) -> None:
        d = len(origin)
        if nodes is None and d not in _NODES:
            raise ValueError(
                f"The measure has {d} dimensions, too many for a grid of nodes. Draw samples from it and "
                "pass rk.measures.Empirical(samples), or choose nodes yourself."
            )
        self.nodes = _NODES[d] if nodes is None else as_count(nodes, "nodes", least=2)
        if self.nodes**d > _MOST_NODES:
            raise TooLargeError(
                f"nodes counts along each axis, so the grid has {nodes}^{d} points. Lower it."
            )
        self._origin, self._scale, self._mass = origin, scale, mass
        self.points, self.weights = self._grid(self.nodes)

    @staticmethod
    @abc.abstractmethod
    def _rule(nodes: int) -> tuple[np.ndarray, np.ndarray]:
        """Nodes in standard units, and their weights in any units."""

    def _grid(self, nodes: int) -> tuple[Any, Any]:
        (x, w), d = self._rule(nodes), len(self._origin)
        index = np.indices((nodes,) * d).reshape(d, -1).T
        return self._origin[None] + self._scale[None] * x[index], self._mass * (w / w.sum())[index].prod(1)

    def _weights(self, n: int) -> Any:
        return self.weights

    def _second_opinion(self, kernel: Kernel, like: Points) -> tuple[Points, Array]:
        """A rule that is about as good, and whose nodes lie between these."""
        points, weights = self._grid(self.nodes + 1)
        return prepare_like(kernel, points, like, "The measure's points", "they"), to_device(weights)


class Lebesgue(Continuous):
    """Volume on the box from `low` to `high`, by Gauss–Legendre quadrature with `nodes` along each axis."""

    def __init__(self, low: Numbers, high: Numbers, nodes: int | None = None) -> None:
        self.low, self.high = _vectors(low=low, high=high)
        width = self.high - self.low
        require_sign(width, "high − low", "positive")
        super().__init__(self.low, width, self._total(width), nodes)

    def _total(self, width: Tensor) -> Any:
        require_sign(width.prod(), "The volume of the box", "positive")
        return width.prod()

    @staticmethod
    @functools.lru_cache(8)
    def _rule(nodes: int) -> tuple[np.ndarray, np.ndarray]:
        # Newton's method on the Legendre polynomial. NumPy's own rule costs the cube of the count.
        x = -np.cos(np.pi * (np.arange(nodes) + 0.75) / (nodes + 0.5))
        for _ in range(5):
            before, value = np.ones(nodes), x
            for j in range(2, nodes + 1):
                before, value = value, ((2 * j - 1) * x * value - (j - 1) * before) / j
            slope = nodes * (before - x * value) / (1 - x**2)
            x = x - value / slope
        return (x + 1) / 2, 1 / ((1 - x**2) * slope**2)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(low={show(self.low)}, high={show(self.high)}, nodes={self.nodes})"


class Uniform(Lebesgue):
    """`Lebesgue` with mass 1."""

    def _total(self, width: Tensor) -> Any:
        return 1.0


class Normal(Continuous):
    """Independent normal coordinates, by quadrature with `nodes` along each axis."""

    def __init__(self, mean: Numbers = 0.0, std: Numbers = 1.0, nodes: int | None = None) -> None:
        self.mean, self.std = _vectors(mean=mean, std=std)
        require_sign(self.std, "std", "positive")
        super().__init__(self.mean, self.std, 1.0, nodes)

    @staticmethod
    def _rule(nodes: int) -> tuple[np.ndarray, np.ndarray]:
        if nodes <= 24:
            return np.polynomial.hermite_e.hermegauss(nodes)
        # Beyond that, Gauss–Hermite spends most nodes where there is no mass. The trapezoid rule in t, with
        # x = sinh t, also converges geometrically, and keeps them close together near the mean.
        t = np.linspace(-1, 1, nodes) * np.arcsinh(min(3.5 + nodes / 12, 10))
        return np.sinh(t), np.cosh(t) * np.exp(-(np.sinh(t) ** 2) / 2)

    def __repr__(self) -> str:
        return f"Normal(mean={show(self.mean)}, std={show(self.std)}, nodes={self.nodes})"


def _vectors(**given: Numbers) -> list[Any]:
    """Numbers or vectors, as vectors of one length. Concrete ones are in float64."""
    arrays = {name: as_numeric(value, name, TIMES) for name, value in given.items()}
    shapes = {array.shape for array in arrays.values()} - {()}
    if len(shapes) > 1 or any(len(shape) != 1 or not shape[0] for shape in shapes):
        raise ValueError(
            f"{' and '.join(given)} have shapes {[array.shape for array in arrays.values()]}. "
            "Pass numbers, or vectors with one entry for each dimension."
        )
    for name, array in arrays.items():
        require_sign(array, name, "finite")
    xp, shape = namespace(arrays), shapes.pop() if shapes else (1,)
    return [xp.broadcast_to(a.astype(float), shape) * 1.0 for a in arrays.values()]
