"""Laplace's approximation. The formulas are in docs/method.md."""
