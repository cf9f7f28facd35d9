"""What kind of loss a lambda is, and its scales, found by evaluating it."""
