"""K for linear functionals of f: derivatives, differences, quadratures and several outputs."""
