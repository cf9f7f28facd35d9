"""Pictures of fits and kernels. Each function draws on `ax`, or on a new figure, and returns the axes.

matplotlib is imported only when something is drawn.
"""

from .columns import relevance
from .functions import fit, surface
from .modes import eigenfunctions, spectrum
from .progress import convergence, path

__all__ = ["convergence", "eigenfunctions", "fit", "path", "relevance", "spectrum", "surface"]
