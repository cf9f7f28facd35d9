"""Ridge problems that differ only in the shares of their rows, as folds do, solved together."""
