"""Finds and rejects the input rows on which a query's expressions fail."""
