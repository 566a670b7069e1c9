"""The SPE's aggregation operators and their accumulators."""
