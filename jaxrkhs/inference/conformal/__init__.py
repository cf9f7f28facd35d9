"""Conformal prediction by CV+ (Barber, Candès, Ramdas and Tibshirani, 2021)."""
