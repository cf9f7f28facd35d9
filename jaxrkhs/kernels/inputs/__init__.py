"""Users' inputs as points: arrays, tables, strings and graphs, with the kernels on the last two."""
