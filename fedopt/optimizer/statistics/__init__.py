"""Estimates of cardinalities, rates and state sizes."""
