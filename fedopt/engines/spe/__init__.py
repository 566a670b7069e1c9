"""The stream processing engine (SPE): vectorized operators on Arrow batches, with hot loops in numba."""
