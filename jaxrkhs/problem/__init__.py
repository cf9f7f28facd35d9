"""What is to be solved, the bound on a candidate's error, and the result. Nothing here knows of methods."""
