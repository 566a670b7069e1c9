"""Runs a continuous query on the workers of a Dask cluster."""
