"""A prior on the hyperparameters, which makes the evidence their posterior."""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from ..core import Scalar, jit_pass
from ..core.userfunction import explain_tracing
from .criterion import Reading
from .parameters import Parameters

Belief = Callable[[dict[str, Array]], Scalar]  # Minus the log density, of the parameters by name.


class Prior:
    def __init__(self, learnt: Parameters, belief: Belief | None) -> None:
        if not (belief is None or callable(belief)):
            raise TypeError(f"prior is {belief!r}. Pass a function, such as lambda p: jnp.sum(1 / p[name]).")
        self._learnt = learnt
        self._cost = belief and jit_pass(jax.value_and_grad(lambda values: belief(values) + 0.0))
        names = [parameter.name for parameter in learnt.parameters]
        try:
            with explain_tracing("prior"):
                self.first = self(learnt.encode(learnt.problem))[0]  # At the user's start.
        except KeyError as error:
            raise ValueError(f"prior reads {error}, but the learnt parameters are {names}.") from None
        except TypeError as error:
            raise TypeError(f"prior must give one number for the dict of {names}: {error}") from error
        if not np.isfinite(self.first):
            raise ValueError(f"prior is {self.first} at the start. Start from parameters that it allows.")

    def __call__(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """Its cost, and the gradient of that in θ."""
        if self._cost is None:
            return 0.0, np.zeros(len(theta))
        cost, gradients = self._cost(values := self._learnt.values(theta))
        return float(cost), self._learnt.pull_back(theta, [gradients[name] for name in values])

    def added_to(self, reading: Reading, theta: np.ndarray) -> Reading:
        cost, gradient = self(theta)
        if not np.isfinite([cost, *gradient]).all():
            return reading._replace(value=np.inf, score=np.inf)
        value, score = reading.value + cost, reading.score + cost
        return reading._replace(value=value, score=score, gradient=reading.gradient + gradient)
