"""From Moments to coefficients: rank, the fast and the careful solve, batches, and the derivative."""
