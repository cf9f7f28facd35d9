"""K as a matrix and as an operator. Nothing here knows of losses."""
