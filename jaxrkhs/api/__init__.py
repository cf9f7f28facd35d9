"""`fit`, `path` and `tune`: from users' arguments to a `Problem`, and from its optimum to a `Solution`."""
