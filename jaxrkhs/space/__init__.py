"""Elements of the reproducing kernel Hilbert space. Nothing here knows of solvers."""
