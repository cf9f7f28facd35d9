"""`save` and `load`."""

import os
from typing import Any

import equinox as eqx
import jax
import numpy as np

from ..core import PyTree, eagerly, require_concrete, row_spec, working_dtype
from ..core.checks import require_precision
from ..inference.bars import ErrorBars
from ..kernels import Kernels
from ..kernels.parameters import check_parameters
from ..kernels.points import widened
from ..problem import Model, Solution
from ..space.digits import InDigits
from ..space.explicit import Explicit
from ..space.function import Function
from ..space.stack import parts_of
from . import archive
from .code import Supply, blaming_kernel, code_in, fingerprint, require_same
from .encoding import decode, encode, require_matching_weights


def save(path: str | os.PathLike[str], model: Model | ErrorBars) -> None:
    """Write a `Solution`, `Function`, `Posterior` or `Conformal` to a file of arrays and JSON.

    The file appears whole or not at all, under exactly this name. It holds the centres, which for an exact
    fit are the training X. It holds no code: not the loss, a function Q, or a kernel function of yours.
    Observations and a basis are held as numbers, so the loaded model needs neither function.
    """
    target = _as_path(path, "rk.save(path, model)")
    if not isinstance(model, Model | ErrorBars):
        raise TypeError(
            f"model is a {type(model).__name__}. Pass one rk.Solution, rk.Function, rk.Posterior or "
            "rk.Conformal; of a scikit-learn estimator, pass its solution_."
        )
    require_concrete("save", model)
    if any(isinstance(f, InDigits) for f in _functions(model)):
        model = eqx.tree_at(
            _functions, model, replace_fn=lambda f: f.settled() if isinstance(f, InDigits) else f
        )
    functions, kernel = _functions(model), _fit_of(model).kernel
    fingerprints = tuple(fingerprint(f) if code_in(f) else None for f in functions)
    tree, arrays = encode((model, fingerprints))
    document: dict[str, Any] = {"dtype": functions[0]._dtype.name, "kernel": repr(kernel)}
    document |= {"code": len(code_in(functions)), "model": tree[0], "witnesses": tree[1]}
    try:  # So that nothing is written that could not be read.
        decode(tree, arrays, Supply(kernel))
    except (archive.Damaged, TypeError, ValueError) as error:
        raise ValueError(
            f"model cannot be saved: {error}\nSave one model that is finite; from the result of a vmap, "
            "take one with jax.tree.map(lambda leaf: leaf[i], model)."
        ) from None
    archive.write(target, document, arrays)


@eagerly
def load(path: str | os.PathLike[str], kernel: Kernels | None = None) -> Any:
    """The model that `save` wrote. Nothing that the file names is run or imported.

    Args:
        kernel: needed if the model's kernel has a function, a network or a subclass of yours. Pass the
            kernel that you fitted, or just that function. Only the code is taken from it: the parameters
            come from the file. It is checked against saved values of k.
    """
    source, supply = _as_path(path, "rk.load(path)"), Supply(kernel)
    document, arrays = archive.read(source)
    with archive.blaming(source):
        saved = np.dtype({"float32": np.float32, "float64": np.float64}[document["dtype"]])
        require_precision(saved, source)
        supply.require(document["code"], document["kernel"])
        model, fingerprints = decode([document["model"], document["witnesses"]], arrays, supply)
        pairs = zip(_functions(model), fingerprints, strict=True)
        return eqx.tree_at(_functions, model, [_revive(f, values, saved) for f, values in pairs])


def _revive(f: Function, values: PyTree, saved: np.dtype) -> Function:
    """f with its kernel frozen and checked."""
    check_parameters(f.kernel)
    point, columns = row_spec(f._points.values), f._points.source.columns
    if has_code := bool(code_in(f)):
        with blaming_kernel():
            kernel = f.kernel._bound(point, columns)
            jax.eval_shape(lambda x: kernel.evaluate(x, x), point)
    else:
        kernel = f.kernel._bound(point, columns)
    f = f._with(kernel, f._points if saved == working_dtype() else widened(kernel, f._points), f.alpha)
    if isinstance(f, Explicit):
        require_matching_weights(f)
    if has_code:
        left, right, expected = values
        require_same(f, left, right, expected, float(np.finfo(saved).eps))
    return f


def _fit_of(model: Model | ErrorBars) -> Model:
    return model.solution if isinstance(model, ErrorBars) else model


def _functions(model: Model | ErrorBars) -> list[Function]:
    fit = _fit_of(model)
    return list(parts_of(fit.function if isinstance(fit, Solution) else fit))


def _as_path(path: object, usage: str) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is a {type(path).__name__}. Pass a file name first: {usage}.")
    # Not a Path, which would drop the slash that makes "models/" a folder.
    return os.path.expanduser(os.fspath(path))
