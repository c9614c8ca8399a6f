"""What JAX lacks, with no word of regression: float64 while x64 is off, block loops, and a bound on programs."""
