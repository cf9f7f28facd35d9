"""Learning hyperparameters: the criteria, and the optax loop over them."""
