"""Kernel formulas, their algebra and their inputs. Nothing here knows of blocks or devices.

A class in `__all__` is exported as `rk.Name`, and `rk.save` can write it. Other layers use the rest.
"""

from .algebra import Constant, Power, add, multiply
from .base import Kernel, KernelLike, Kernels, Operations
from .inputs.graphs import WeisfeilerLehman
from .inputs.levels import Categorical
from .inputs.prepare import evaluate_pair, listed_points, prepare, prepare_like
from .inputs.strings import KmerSpectrum, WeightedDegree
from .points import Points
from .standard import RBF, Brownian, Laplacian, Linear, Matern, Periodic, Polynomial, RationalQuadratic
from .transforms import After, Normalized, On
from .user import Precomputed, Subclassed, as_kernel

Operations.call, Operations.freeze = evaluate_pair, Subclassed
Operations.add, Operations.multiply, Operations.power = add, multiply, Power
Operations.on, Operations.after, Operations.normalize = On, After, Normalized

__all__ = ["RBF", "Laplacian", "Matern", "Periodic", "RationalQuadratic"]
__all__ += ["Brownian", "Constant", "Kernel", "Linear", "Polynomial", "Precomputed"]
__all__ += ["Categorical", "KmerSpectrum", "WeightedDegree", "WeisfeilerLehman"]
