"""The eddy of Avnur and Hellerstein (SIGMOD 2000), on batches: it orders commuting steps as it runs."""
