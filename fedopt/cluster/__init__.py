"""Plans over several sites or workers, and their execution on Dask."""
