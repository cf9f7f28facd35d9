"""What follows from an optimum: its derivatives, by the implicit function theorem."""
