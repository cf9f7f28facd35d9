"""Newton's method for convex losses, and the ways to solve the linear system of its steps."""
