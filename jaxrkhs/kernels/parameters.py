"""A kernel's parameters by name, and the map that frees them from their constraints."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..core import PyTree, T
from ..core.checks import require_sign
from .base import Kernel, KernelLike
from .user import as_kernel


class _Leaf(NamedTuple):
    name: str
    value: Array
    sign: str | None
    fixed: bool


def describe(root: PyTree) -> list[_Leaf]:
    """Every leaf, with what the metadata of the fields above it say."""
    leaves = []
    for path, value in jax.tree_util.tree_leaves_with_path(root):
        node, names, marks = root, [], dict[str, Any]()
        for key in path:
            name = jax.tree_util.keystr((key,), simple=True)
            fields = dataclasses.fields(node) if dataclasses.is_dataclass(node) else ()
            metadata = next((dict(field.metadata) for field in fields if field.name == name), {})
            marks |= metadata
            if not metadata.get("inline"):
                names.append(name)
            children, _ = jax.tree_util.tree_flatten_with_path(node, is_leaf=_is_not(node))
            node = dict(children)[(key,)]
        leaves.append(_Leaf(".".join(names), value, marks.get("sign"), marks.get("fixed", False)))
    return leaves


def _is_not(node: object) -> Any:
    return lambda other: other is not node


def parameters(kernel: KernelLike) -> dict[str, Array]:
    """The learnable parameters by dotted path, such as "kernels.0.lengthscale"."""
    return {leaf.name: leaf.value for leaf in describe(as_kernel(kernel)) if not leaf.fixed}


def unconstrain(kernel: T) -> T:
    """The same pytree with its positive parameters replaced by their logarithms.

    The result is for an optimiser to update. Pass it through `constrain` before using it as a kernel.
    """
    # The logarithm of 0 is kept finite, since an optimiser's arithmetic would turn −∞ into NaN.
    log = lambda x: jnp.log(jnp.where(x == 0, jnp.finfo(x.dtype).tiny, x))
    return _map_signed(log, kernel)


def constrain(kernel: T) -> T:
    """The inverse of `unconstrain`. No gradient reaches leaves that are not parameters."""
    return _map_signed(jnp.exp, kernel)


def _map_signed(fn: Callable[[Array], Array], tree: T) -> T:
    free = lambda leaf: jax.lax.stop_gradient(leaf.value) if leaf.fixed else leaf.value
    values = [fn(leaf.value) if leaf.sign else free(leaf) for leaf in describe(tree)]
    return jax.tree.unflatten(jax.tree.structure(tree), values)


def check_parameters(kernel: Kernel) -> None:
    """Raise if a parameter has left its range, as an optimiser's update can make it do."""
    for leaf in describe(kernel):
        if not leaf.fixed:
            try:
                require_sign(leaf.value, f"The kernel's {leaf.name}", leaf.sign or "finite")
            except ValueError as error:
                advice = "Optimise rk.unconstrain(kernel), and apply rk.constrain before each use."
                raise ValueError(f"{error} {advice}") from None
