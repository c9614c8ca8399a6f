"""From samples to Moments: origins, weights, and each kind of pass over the data."""
