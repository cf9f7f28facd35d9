"""Estimators for scikit-learn's pipelines and searches."""

try:
    from sklearn.utils.validation import validate_data as _  # noqa: F401  New in 1.6.
except ImportError as error:
    raise ImportError(
        "jaxrkhs.sklearn needs scikit-learn 1.6.1 or later. Run pip install -U scikit-learn, or in a clone "
        'pip install ".[sklearn]".'
    ) from error

from .auto.classifier import AutoKernelClassifier
from .auto.regressor import AutoKernelRegressor
from .classifier import KernelClassifier
from .features import KernelFeatures
from .regressor import KernelRegressor

__all__ = [
    "AutoKernelClassifier",
    "AutoKernelRegressor",
    "KernelClassifier",
    "KernelFeatures",
    "KernelRegressor",
]
