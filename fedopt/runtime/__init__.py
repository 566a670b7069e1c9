"""Executes job graphs: the control plane, the scheduler, the source readers and the metrics."""
