"""What all the estimators share: nested parameters, pickles and the seed."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags

from ..core.pickling import ByValue
from ..kernels import RBF
from .nested import parts, with_parts

_NESTED = ("kernel", "loss", "penalty")
_CODE = (*_NESTED, "solver", "kernel_", "_loss_type")  # What may be a user's function or class.


class Estimator(BaseEstimator):
    """A subclass ends its `fit` by setting `_function`, which is what it predicts with."""

    random_state: Any

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The arguments; and if `deep`, the parts of the kernel, the loss and the penalty."""
        params = super().get_params(deep=False)
        if deep:
            for name in _NESTED:
                params |= parts(params.get(name), name)
            if params.get("kernel", ...) is None:
                params["kernel__lengthscale"] = None
        return params

    def set_params(self, **params: Any) -> Self:
        """Set arguments, or their parts. A part is checked at once, and replaces its owner by a new one."""
        current = self.get_params(deep=False) | params
        for name in filter(current.__contains__, _NESTED):
            changes = {key: params.pop(key) for key in list(params) if key.startswith(f"{name}__")}
            owner = current[name]
            if name == "kernel" and owner is None:
                owner = RBF()
                if changes.get("kernel__lengthscale") is None:
                    changes.pop("kernel__lengthscale", None)
            if changes:
                params[name] = with_parts(owner, name, changes)
        return super().set_params(**params)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return state | {name: ByValue(state[name]) for name in _CODE if state.get(name) is not None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: v.value if isinstance(v, ByValue) else v for name, v in state.items()})

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_function")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _forget(self) -> None:
        """Drop the last fit, so that it cannot answer for a new one that fails."""
        for name in [name for name in vars(self) if name.endswith("_") or name == "_function"]:
            delattr(self, name)

    def _key(self) -> Any:
        if isinstance(self.random_state, np.random.RandomState):
            return self.random_state.randint(2**31 - 1)
        if not isinstance(self.random_state, int | np.integer | None):
            raise TypeError(f"random_state is {self.random_state!r}. Pass None, an integer or a RandomState.")
        return self.random_state
