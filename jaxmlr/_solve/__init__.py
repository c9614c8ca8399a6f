"""From Moments to a model, in small dense algebra: factor, judge the rank, refine, and report."""
