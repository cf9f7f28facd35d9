"""Working sets: Newton's method on the rows that have not settled on a straight piece of their loss."""
