"""Permutation tests with kernels."""
