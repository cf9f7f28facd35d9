"""`KernelRegressor`."""

from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import validate_data

from ..api.placement import budget_for
from ..core import Batch
from ..core.checks import as_numeric, as_rows
from ..core.memory import densified
from ..kernels import Kernels
from ..objectives.losses import Loss, LossLike, Poisson, Squared
from ..objectives.penalties import PenaltyLike
from ..objectives.survival import Cox, read_fields
from ..solvers.stopping import Optimiser
from .inputs import require_present
from .probing import result_size
from .supervised import Supervised, require_targets


class KernelRegressor(RegressorMixin, Supervised):
    """Minimise the mean of loss(y_i, f(x_i) + b), plus a penalty on ‖f‖, and predict f(x) + b.

    Args:
        kernel: as in `rk.fit`. By default RBF, with lengthscale² half the sum of the columns' variances.
        loss: as in `rk.fit`; by default the squared loss. Each column of y gets an output. A function then
            sees the vectors y_i and f_i, and if it returns a number for each output, those are summed.
            A function that picks from the columns of y, by name or position, has a single output.
        penalty: a number λ for λ‖f‖², a function Q(‖f‖), or one of `rk.penalties`. Ridge's alpha is nλ.
            "auto" is λ = min(1/(2n), 1e-3) for n distinct rows.
        intercept, centers, solver, tol, max_steps: as in `rk.fit`.
        random_state: a seed or a RandomState, for the centres and the preconditioner. None is a fixed seed.

    Attributes:
        solution_: the `rk.Solution`, with its gap and its kernel.
        n_features_in_, feature_names_in_: the number and the names of the columns of X, if it has them.
    """

    _log_link = _column = False

    def __init__(
        self,
        kernel: Kernels | None = None,
        *,
        loss: LossLike | None = None,
        penalty: PenaltyLike | str = "auto",
        intercept: bool = True,
        centers: Batch = None,
        solver: Optimiser | None = None,
        tol: float | None = None,
        max_steps: int | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.kernel = kernel
        self.loss = loss
        self.penalty = penalty
        self.intercept = intercept
        self.centers = centers
        self.solver = solver
        self.tol = tol
        self.max_steps = max_steps
        self.random_state = random_state

    def fit(self, X: Batch, y: Batch, sample_weight: Batch = None) -> Self:
        """Fit y of shape (n,) or (n, c), or a dict or DataFrame of the fields that the loss reads by name.

        Weight 0 drops a row, and weight 2 repeats it.
        """
        self._forget()
        budget_for(None, X, None, self.centers, None, None)
        loss = Squared() if self.loss is None else self.loss
        given = y = densified(y, "y")
        fields, self._column = _as_fields(y, loss), False
        if fields is None:
            if hasattr(y, "iloc"):
                y = as_numeric(y, "y")  # scikit-learn would read the text "007" as 7.
            require_present(y)
            y = as_numeric(validate_data(self, y=y, multi_output=True, y_numeric=True), "y")
            self._column = y.shape[1:] == (1,)
            y = y[:, 0] if self._column else y
            outputs, loss = count_outputs(y, loss)
        else:
            y, outputs = fields, None
        X, weights, centers = self._read(X, given, sample_weight)
        require_targets(y, len(weights))
        self._log_link = isinstance(loss, Poisson)
        self._solve(X, y, weights, loss=loss, outputs=outputs, centers=centers)
        return self

    def predict(self, X: Batch) -> np.ndarray:
        """f(X) + b, with a column for each output. For `rk.losses.Poisson()`, the mean exp(f(X) + b)."""
        values = self._values(X)
        values = np.exp(values) if self._log_link else values
        return values.reshape(len(values), -1) if self._column else values

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _as_fields(y: Batch, loss: Any) -> Any:
    """y as a dict of arrays, if it is a dict, or a table whose columns the loss reads by name."""
    if isinstance(loss, Cox):
        return read_fields(y)
    if isinstance(y, Mapping):
        return as_rows(y, "y")
    if isinstance(loss, Loss) or not hasattr(y, "columns"):
        return None
    fields = as_rows({name: y[name] for name in y.columns}, "y")
    if not isinstance(size := result_size(loss, fields, None), Exception):
        return fields if size == 1 else None
    # A loss that cannot take a row of numbers either has a fault of its own, which the fit will explain.
    rows = np.stack(list(fields.values()), 1)
    forms = [(rows, len(fields)), (rows, None)] if len(fields) > 1 else [(rows[:, 0], None)]
    return fields if all(isinstance(result_size(loss, *form), Exception) for form in forms) else None


def count_outputs(y: np.ndarray, loss: Any) -> tuple[int | None, Any]:
    """The number of outputs, and the loss of them all."""
    columns = y.shape[1] if y.ndim > 1 else None
    if isinstance(loss, Loss):
        # Several quantiles of one target have an output each.
        return columns or next((len(leaf) for leaf in jax.tree.leaves(loss) if np.ndim(leaf)), None), loss
    if columns is None or result_size(loss, y, columns) != columns:
        return columns, loss
    if result_size(loss, y, None) == 1:
        return None, loss  # It picks from the columns of y, as from a count and its exposure.
    return columns, lambda y, f: jnp.sum(loss(y, f))
