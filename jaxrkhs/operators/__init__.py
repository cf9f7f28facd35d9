"""K as a matrix and as an operator: where it lives, and what it may take. Nothing here knows of losses."""
