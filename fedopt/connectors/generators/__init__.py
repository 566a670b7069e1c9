"""Sources that generate benchmark data."""
