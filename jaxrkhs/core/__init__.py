"""What every layer shares: arrays, pytree modules, errors and the capture of users' functions."""
