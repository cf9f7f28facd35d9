"""What a user's loss expects: one output or all of them, and which labels."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core import Batch
from ..core.named import call_on_rows
from ..core.userfunction import explain_tracing, with_fewest_integers
from ..objectives.arguments import check_signature


def result_size(loss: Callable[..., Array], y: Batch, outputs: int | None) -> int | Exception:
    """How many numbers the loss returns for a row of y; or what it raises."""
    check_signature(loss)
    f = jax.ShapeDtypeStruct(() if outputs is None else (outputs,), jnp.result_type(float))
    trace = lambda y: jax.eval_shape(lambda y, f: jnp.asarray(call_on_rows(loss, None, y, f)), y, f)
    try:
        with explain_tracing("loss"):
            return with_fewest_integers(trace, y)[0].size
    except Exception as error:  # A wrong shape can fail in any way, as by an assertion.
        return error


def takes_all_scores(loss: Callable[..., Array], classes: int) -> bool:
    """Whether it is loss(class number, scores), and not a margin loss(±1, score)."""
    margin, vector = result_size(loss, np.ones(1), None), result_size(loss, np.zeros(1, int), classes)
    if (margin == 1) != (vector == 1):
        return vector == 1
    if margin == 1:
        raise TypeError(
            "loss returns one number both for a single score f and for a vector of scores, so its meaning is "
            "unclear. If y is ±1, take out the sum, mean or maximum over f. If y is a class number, use f "
            "as a vector, as in f[y] or jax.nn.one_hot(y, len(f))."
        )
    tell = lambda got: f"raises {got!r}" if isinstance(got, Exception) else f"returns {got} numbers"
    raise TypeError(
        f"loss must return one number. For y = ±1 and a single score f, it {tell(margin)}. For a class "
        f"number y and a vector f of {classes} scores, it {tell(vector)}."
    ) from (margin if isinstance(margin, Exception) else None)


def require_signed_labels(loss: Callable[..., Array]) -> None:
    """Refuse a loss for y = 0 or 1. Given y = −1, it would converge to a model of something else."""
    table = jax.vmap(jax.vmap(lambda y, f: jnp.ravel(loss(y, f))[0], (None, 0)), (0, None))
    minus, zero, plus = np.asarray(jax.jit(table)(np.arange(-1.0, 2), np.array([-8, -2, -0.5, 0.5, 2, 8])))
    mirrors = lambda values: np.allclose(values, plus[::-1], rtol=1e-2, atol=1e-4)
    leans_left = lambda values: np.any(values[:3] < values[:2:-1])
    # With weights on the classes there is no symmetry. But a test such as y == 0 takes −1 for the positive
    # class, and a cross-entropy is negative at −1 and nowhere else.
    like_zero = (mirrors(zero) and not mirrors(minus)) or (leans_left(zero) and not leans_left(minus))
    if like_zero or minus.min() < -1e-3 < min(zero.min(), plus.min()):
        raise ValueError(
            "loss seems to be written for the labels 0 and 1, but the classifier passes y = −1 and +1. "
            "Wrap it: lambda y, f: loss((y + 1) / 2, f)."
        )
