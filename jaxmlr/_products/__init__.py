"""The hot loop: from the stored rows to their Moments. Only this package chooses among kernels."""
