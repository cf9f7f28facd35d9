"""Many ridge fits: along a path of penalties, or in search of the optimum for any Q."""
