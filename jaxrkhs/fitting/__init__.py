"""A posed problem's way through the solver, and back out as a model in the caller's precision."""
