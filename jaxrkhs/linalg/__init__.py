"""Numerical linear algebra. Nothing here knows of kernels or of losses."""
