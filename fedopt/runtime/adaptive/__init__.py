"""Re-optimization of running queries, and migration to the new plan."""
