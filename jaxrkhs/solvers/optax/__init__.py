"""Any optax optimiser as a method."""
