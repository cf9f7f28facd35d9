"""Whether a user's loss takes one output at a time, or all together. Only shapes are traced."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core.userfunction import explain_tracing, with_fewest_integers
from ..objectives.arguments import check_signature


def result_size(loss: Any, y: np.ndarray, outputs: int | None) -> int | Exception:
    """How many numbers the loss returns for a row of y; or what it raises."""
    check_signature(loss)
    f = jax.ShapeDtypeStruct(() if outputs is None else (outputs,), jnp.result_type(float))
    trace = lambda y: jax.eval_shape(lambda y, f: jnp.asarray(loss(y, f)), y, f)
    try:
        with explain_tracing("loss"):
            return with_fewest_integers(trace, y)[0].size
    except Exception as error:  # A wrong shape can fail in any way, as by an assertion.
        return error


def takes_all_scores(loss: Any, classes: int) -> bool:
    """Whether it is loss(class number, scores), and not a margin loss(±1, score)."""
    margin, vector = result_size(loss, np.ones(1), None), result_size(loss, np.zeros(1, int), classes)
    if (margin == 1) != (vector == 1):
        return vector == 1
    if margin == 1:
        raise TypeError(
            "loss returns one number both for a single score f and for a vector of scores, so its meaning is "
            "unclear. If y is ±1, take out the sum, mean or maximum over f. If y is a class number, use f as a "
            "vector, as in f[y] or jax.nn.one_hot(y, len(f))."
        )
    tell = lambda result: (
        f"raises {result!r}" if isinstance(result, Exception) else f"returns {result} numbers"
    )
    raise TypeError(
        f"loss must return one number. For y = ±1 and a single score f, it {tell(margin)}. For a class number "
        f"y and a vector f of {classes} scores, it {tell(vector)}."
    ) from (margin if isinstance(margin, Exception) else None)
