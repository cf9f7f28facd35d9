"""Inputs that are not plain arrays: tables, strings and graphs, with the kernels on the last two."""
