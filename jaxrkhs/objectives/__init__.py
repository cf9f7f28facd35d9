"""Losses and penalties: values, slopes and proximal points. Nothing here knows of kernels."""
