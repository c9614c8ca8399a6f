"""The only code that knows hardware: the sums over the samples, and the Cholesky factor, by the fastest route."""
