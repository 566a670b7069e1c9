"""The SPE's operators for window functions and top-N."""
