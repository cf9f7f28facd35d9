"""The parts of kernels, losses and penalties, by names such as "kernel__kernels__0__lengthscale"."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import numpy as np

from ..core import PyTree, with_leaves
from ..core.checks import as_parameter
from ..core.userfunction import UserFunction
from ..kernels import Kernel, as_kernel
from ..kernels.lengthscales import ByName, as_lengthscale
from ..kernels.parameters import describe
from ..kernels.transforms import Mapped
from ..kernels.user import Subclassed, UserKernel
from ..objectives.penalties import Custom


def parts(node: PyTree, name: str) -> dict[str, Any]:
    """Everything below `node`, which is called `name`. Arrays come as NumPy copies."""
    found = {}
    for key, child in _children(node).items():
        found[f"{name}__{key}"] = np.array(child)[()] if eqx.is_array(child) else child
        found |= parts(child, f"{name}__{key}")
    return found


def with_parts(node: PyTree, name: str, changes: dict[str, Any]) -> Any:
    """A new `node` with some of its `parts` changed and checked."""
    changed, left = {}, set(changes)
    for key, child in _children(node).items():
        path = f"{name}__{key}"
        below = {other: value for other, value in changes.items() if other.startswith(f"{path}__")}
        if path in changes:
            child = as_kernel(changes[path]) if isinstance(child, Kernel) else changes[path]
            child = as_lengthscale(child) if below and isinstance(child, Mapping) else child
        if path in changes or below:
            changed[key] = with_parts(child, path, below) if below else child
        left -= {path, *below}
    if left:
        known = list(parts(node, name))
        remedy = f"Choose from {known}." if known else f"It has no parts, so set {name} itself."
        raise ValueError(f"Invalid parameter {min(left)!r}: {name} is {node!r:.200}. {remedy}")
    return _rebuild(node, name, changed)


def _is_built_in(node: PyTree) -> bool:
    return type(node).__module__.startswith("jaxrkhs.")


def _takes_its_fields(node: PyTree) -> bool:
    """Whether the constructor's arguments are the fields. Of any other module, only the leaves can be set."""
    if _is_built_in(node):
        return not isinstance(node, UserKernel | Subclassed | UserFunction | Custom)
    return type(node).__dataclass_params__.init


def _children(node: PyTree) -> dict[str, Any]:
    if type(node) in (list, tuple) and all(map(callable, node)):
        return {str(i): child for i, child in enumerate(node)}
    if isinstance(node, ByName):
        return {str(key): value for key, value in node.items()}
    if not isinstance(node, eqx.Module):
        return {}
    if not _takes_its_fields(node):
        leaves = (leaf for leaf in describe(node) if not leaf.fixed and eqx.is_array_like(leaf.value))
        return {leaf.name.replace(".", "__"): leaf.value for leaf in leaves}
    fields = (field for field in dataclasses.fields(node) if field.init and not field.metadata.get("fixed"))
    # The columns of `on` are stored in a form that its constructor would misread.
    return {f.name: getattr(node, f.name) for f in fields if not (isinstance(node, Mapped) and _is_static(f))}


def _is_static(field: dataclasses.Field) -> bool:
    return bool(field.metadata.get("static"))


def _rebuild(node: PyTree, name: str, changed: dict[str, Any]) -> Any:
    if isinstance(node, list | tuple):
        return type(node)(changed.get(str(i), child) for i, child in enumerate(node))
    if isinstance(node, ByName):
        return {key: changed.get(str(key), value) for key, value in node.items()}
    if isinstance(node, Mapped):
        return eqx.tree_at(lambda k: [getattr(k, key) for key in changed], node, list(changed.values()))
    if _is_built_in(node) and _takes_its_fields(node):
        return dataclasses.replace(node, **changed)  # Its constructor checks the values.
    leaves = {leaf.name.replace(".", "__"): (i, leaf) for i, leaf in enumerate(describe(node))}
    for key in changed.keys() & leaves.keys():
        leaf = leaves[key][1]
        if isinstance(leaf.value, float) or eqx.is_inexact_array(leaf.value):
            sign = leaf.sign or "finite"
            changed[key] = as_parameter(changed[key], f"{name}__{key}", sign=sign, vector=True)
    if _takes_its_fields(node):
        return dataclasses.replace(node, **changed)
    return with_leaves(node, [leaves[key][0] for key in changed], list(changed.values()))
