"""The parts of a kernel that are a user's code. A file holds their numbers, and values to know them by."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import PyTree, count_rows, jit_briefly, take_rows, to_device, with_leaves
from ..core.errors import PrecisionWarning, Refusal, warn
from ..core.userfunction import UserFunction
from ..kernels import Kernel, Kernels, Points, as_kernel
from ..kernels.points import resolve
from ..kernels.user import Subclassed
from ..operators.matrix import matrix
from ..space.function import Function

_ROWS, _EACH = 16, 16
_REMEDY = "Pass the kernel that the model was fitted with; the variables that it reads must be as they were."


def is_code(node: object) -> bool:
    return isinstance(node, UserFunction | Subclassed) or (isinstance(node, Kernel) and not node._built_in())


def code_in(tree: PyTree) -> list[Any]:
    return list(filter(is_code, jax.tree.leaves(tree, is_leaf=is_code)))


def numbers_of(part: PyTree) -> tuple[Array, ...]:
    """Its first leaves. Any later ones are variables that it read, and come from the code itself."""
    if isinstance(part, UserFunction):
        return tuple(jax.tree.leaves(part.weights))
    return tuple(jax.tree.leaves(part.instance if isinstance(part, Subclassed) else part))


class Supply:
    """The code in the `kernel` argument of `load`."""

    def __init__(self, kernel: Kernels | None) -> None:
        given = [] if kernel is None else kernel if isinstance(kernel, list | tuple) else [kernel]
        self._parts, self._absent = code_in(list(map(as_kernel, given))), kernel is None

    def require(self, count: int, description: str) -> None:
        if count and self._absent:
            raise Refusal(
                f"This model's kernel, {description:.200}, has code of yours, which a file does not hold. "
                "Pass it again: rk.load(path, kernel=the_kernel_that_you_fitted)."
            )
        if count != len(self._parts):
            raise Refusal(
                f"kernel has {len(self._parts)} functions or classes of yours, but the model's kernel, "
                f"{description:.200}, has {count}. {_REMEDY if count else 'Leave kernel out.'}"
            )

    def part(self, index: int, function: bool, numbers: tuple[Array, ...]) -> Any:
        """The user's code, with the saved numbers in place of its own."""
        part = self._parts[index]
        given, saved = ([np.shape(leaf) for leaf in leaves] for leaves in (numbers_of(part), numbers))
        if given != saved or function != isinstance(part, UserFunction):
            kinds = {True: "function", False: "subclass of Kernel"}
            raise Refusal(
                f"kernel has a {kinds[isinstance(part, UserFunction)]} with parameters of shapes {given}, "
                f"where the model has a {kinds[function]} with {saved}. {_REMEDY}"
            )
        return with_leaves(part, range(len(numbers)), numbers)


@contextmanager
def blaming_kernel() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, LookupError) as error:
        raise Refusal(f"kernel does not work on this model's centres: {error}\n{_REMEDY}") from error


def fingerprint(f: Function) -> tuple[Array, Array, Array]:
    """Pairs of centres, and k on them. Far pairs alone would give 0 for any narrow kernel."""
    m = count_rows(f._points.values)
    rows = np.linspace(0, m - 1, _ROWS).astype(np.int32)
    K = np.abs(np.asarray(matrix(f.kernel, take_rows(f._points, rows), f._points)))
    ranks = np.round(np.geomspace(1, m, _EACH)).astype(int) - 1
    pairs = np.repeat(rows, _EACH), np.argsort(-K, 1)[:, ranks].ravel()
    left, right = (to_device(index, np.int32) for index in pairs)
    return left, right, _on_pairs(f.kernel, f._points, left, right)[0]


def require_same(f: Function, left: Array, right: Array, saved: Array, eps: float) -> None:
    """Raise unless the kernel gives the fingerprint's values, which were rounded to `eps`."""
    now, size = (np.asarray(a, float) for a in _on_pairs(f.kernel, f._points, left, right))
    before = np.asarray(saved, float)
    change = np.nan_to_num(np.abs(now - before) / np.maximum(size, np.finfo(np.float32).tiny), nan=np.inf)
    i = int(np.argmax(change))
    text = f"kernel gives {now[i]:.9g} on centres {left[i]} and {right[i]}, where it gave {before[i]:.9g}."
    if change[i] > eps**0.5:
        raise Refusal(f"{text} {_REMEDY}")
    if change[i] > 64 * eps:
        warn(f"{text} Unless its formula rounds that much, it has changed. {_REMEDY}", PrecisionWarning)


@jit_briefly
def _on_pairs(kernel: Kernel, points: Points, left: Array, right: Array) -> tuple[Array, Array]:
    """k(x, z), and the most that it could be."""
    x, z = (take_rows(resolve(kernel, points, points), index) for index in (left, right))
    k = jax.vmap(kernel.evaluate)
    return k(x, z), jnp.sqrt(jnp.abs(k(x, x))) * jnp.sqrt(jnp.abs(k(z, z)))
