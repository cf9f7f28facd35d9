"""Kernel formulas, their algebra and their inputs. Nothing here knows of blocks or devices."""
