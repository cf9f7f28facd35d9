"""`KernelFeatures`."""

from typing import Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags

from ..api.centres import uniform_rows
from ..core import Batch, PyTree, working_dtype
from ..core.batches import take_batch
from ..core.checks import as_count, make_rng
from ..core.errors import PrecisionWarning, warn
from ..core.padding import padded_size
from ..kernels import KernelLike, prepare
from ..operators.definite import require_valid_kernel
from .base import KernelEstimator
from .components import exact, expand, restricted
from .rows import Distinct, distinct, in_users_order


class KernelFeatures(ClassNamePrefixFeaturesOutMixin, TransformerMixin, KernelEstimator):
    """The principal components of k(x, ·): kernel PCA, or with `centers` its Nyström approximation.

    Args:
        kernel: as in `rk.fit`. By default RBF, with lengthscale² half the sum of the columns' variances.
        n_components: the number of features. Those beyond the numerical rank are 0. By default, that rank.
        centers: project on the span of these points, or of this many rows of X chosen uniformly.
        with_mean: whether to subtract the features' mean. Without that, Φ(x)·Φ(z) approximates k(x, z).
        random_state: a seed or a RandomState, for the centres. None is a fixed seed.

    Attributes:
        kernel_: the kernel that was used.
        eigenvalues_: each feature's weighted sum of squares over X, descending.
        n_features_in_, feature_names_in_: the number and the names of the columns of X, if it has them.
    """

    def __init__(
        self,
        kernel: KernelLike | None = None,
        *,
        n_components: int | None = None,
        centers: Batch = None,
        with_mean: bool = True,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.kernel = kernel
        self.n_components = n_components
        self.centers = centers
        self.with_mean = with_mean
        self.random_state = random_state

    def fit(self, X: Batch, y: Batch = None, sample_weight: Batch = None) -> Self:
        """Find the components. y is ignored. Weight 0 drops a row, and weight 2 repeats it."""
        self._forget()
        X, weights, centers = self._read(X, None, sample_weight)
        count = None if self.n_components is None else as_count(self.n_components, "n_components")
        if not isinstance(self.with_mean, bool | np.bool_):
            raise TypeError(f"with_mean is {self.with_mean!r}. Pass True or False.")
        rows = distinct(X, None, weights)
        self.kernel_ = self._kernel_for(take_batch(X, rows.chosen), rows.weights)
        padded = take_batch(X, np.resize(rows.chosen, padded_size(max(rows.size, 256))))
        with in_users_order(lambda: self._check_kernel_on(X, centers is None)):
            kernel, points, found = self._decompose(padded, rows, centers, count)
        if rows.size > 1 and found.cutoff > 1e-3 * found.variances.max(initial=0):
            lost = found.cutoff / found.variances.max(initial=found.cutoff)
            warn(
                f"The points differ so little to this kernel that {working_dtype()} loses components with up "
                f"to {lost:.1%} of the first one's variance. Centre X, or shorten the lengthscale.",
                PrecisionWarning,
            )
        alpha, rank = found.alpha, len(found.variances)
        signs = found.signs()
        self._n_features_out = count or max(rank, 1)
        zeros = (0, self._n_features_out - rank)
        self.eigenvalues_ = np.pad(rows.weights.sum() * found.variances, zeros)
        self._offset = np.pad(found.offset * signs, zeros)
        self._function = expand(kernel, points, np.pad(alpha * signs, [(0, 0), zeros]))
        return self

    def _check_kernel_on(self, X: Batch, as_a_matrix: bool) -> None:
        kernel, points = prepare(self.kernel_, self._named(X))
        if as_a_matrix and not kernel._proven():
            require_valid_kernel(kernel, points)

    def _decompose(self, padded: Batch, rows: Distinct, centers: Batch, count: int | None) -> PyTree:
        share = rows.weights / rows.weights.sum()
        if centers is None:
            kernel, points = prepare(self.kernel_, self._named(padded))
            return kernel, points, exact(kernel, points, share, count, self.with_mean)
        if np.isscalar(centers):
            chosen = uniform_rows(rows.size, as_count(centers, "centers"), None, make_rng(self._key()))
            centers = take_batch(padded, chosen)
        kernel, points = prepare(self.kernel_, self._named(centers), "centers")
        return kernel, points, restricted(kernel, points, padded, share, count, self.with_mean)

    def transform(self, X: Batch) -> np.ndarray:
        """A row of features for each point: in float32 if X is, and otherwise in float64."""
        points = self._query(X)
        features = np.asarray(self._function(points), float)[:, : self._n_features_out] - self._offset
        return features.astype(np.float32) if getattr(points, "dtype", None) == np.float32 else features

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
