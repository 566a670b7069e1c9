"""Statistics, status and Prometheus metrics of a run."""
