"""The Hilbert space itself: its elements, measures and Mercer's basis. Nothing here knows of solvers."""
