"""Every optax optimiser behind one way of calling it.

Optimisers differ in the keywords that they need or refuse, and `optax.lookahead` in its parameters too.
Wrappers such as `optax.chain` hide which, so the only way to tell is to call them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from ...core import PyTree, Tensor, show_shapes
from ..stopping import Optimiser

Objective = Callable[[Array], Array]

_USUAL = ("value", "grad", "value_fn")
# The keywords to offer, in turn.
_OFFERS = (_USUAL, (*_USUAL, "grad_fn", "obj_fn"), ("grad_fn",), ("obj_fn",), ("value",), ())
_REFUSALS = (TypeError, ValueError, AttributeError, IndexError, KeyError)


class _Unmet(TypeError):
    """The optimiser needs something that it cannot be given."""


def adapt(optimiser: Optimiser, name: str) -> optax.GradientTransformationExtraArgs:
    """The optimiser on one array θ, with a state whose types stay the same. The user knows it as `name`.

    Its update takes `value`, `grad` and `value_fn`; and `obj_fn`, where there is an objective with second
    derivatives.
    """
    inner = optax.with_extra_args_support(optimiser)

    def init(theta: Array) -> PyTree:
        slow = theta if _looks_ahead(inner, theta) else None
        with _explained(name, theta):
            return inner.init(_parameters(theta, slow)), slow

    def no_curvature(theta: Array) -> Array:
        raise _Unmet(
            f"{name} needs second derivatives of the objective (obj_fn), and here there are only first ones. "
            "Pass one that needs only gradients, such as optax.adam(0.05) or optax.lbfgs()."
        )

    def update(
        gradient: Array, state: PyTree, theta: Array, obj_fn: Objective = no_curvature, **extras: Any
    ) -> tuple[Array, PyTree]:
        before, slow = state
        extras |= {"obj_fn": obj_fn, "grad_fn": lambda theta, _: jax.grad(extras["value_fn"])(theta)}
        with _explained(name, theta):
            change, after = _offer(inner.update, (gradient, before, _parameters(theta, slow)), extras)
            if slow is not None:
                change, slow = change.fast, slow + change.slow
            if jnp.shape(change) != theta.shape:
                raise _Unmet(
                    f"{name} turned a gradient of shape {theta.shape} into a step of shape "
                    f"{show_shapes(change)}. If it needs a gradient for each example, as dpsgd does, it "
                    "cannot be used: there is only that of the whole objective. Try optax.adam(0.05)."
                )
            return jax.tree.map(_like, (change, (after, slow)), (theta, state))

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def _looks_ahead(optimiser: optax.GradientTransformationExtraArgs, theta: Array) -> bool:
    found = lambda node: isinstance(node, optax.LookaheadState)
    with suppress(*_REFUSALS):
        state = jax.eval_shape(optimiser.init, _parameters(theta, theta))
        return any(map(found, jax.tree.leaves(state, is_leaf=found)))
    return False


def _parameters(theta: Array, slow: Array | None) -> PyTree:
    return theta if slow is None else optax.LookaheadParams(theta, slow)


def _offer(update: Callable[..., PyTree], args: tuple[PyTree, ...], extras: dict[str, Any]) -> Any:
    """update(*args) with the first set of keywords that it takes."""
    errors = []
    for keywords in _OFFERS:
        try:
            return update(*args, **{key: extras[key] for key in keywords})
        except _Unmet:
            raise
        except _REFUSALS as error:
            errors.append(error)
    # That a keyword is unwelcome says nothing of what is missing.
    raise next((error for error in errors if "unexpected keyword" not in str(error)), errors[0])


def _like(new: Tensor, old: Tensor) -> Any:
    dtype = jnp.result_type(old)
    return new if jnp.result_type(new) == dtype else jnp.asarray(new).astype(dtype)


@contextmanager
def _explained(name: str, theta: Array) -> Iterator[None]:
    try:
        yield
    except _Unmet as error:
        raise TypeError(str(error)) from None
    except _REFUSALS as error:
        raise TypeError(
            f"{name} needs something that it was not given ({type(error).__name__}: {error!s:.300}). Its "
            f"parameters are one array, of shape {theta.shape}, and its update may take value, grad, "
            "value_fn, grad_fn and obj_fn. Bind any other argument yourself. optax.lookahead must be "
            "outermost; it and contrib.sam pass none of these to the optimisers inside them."
        ) from error
