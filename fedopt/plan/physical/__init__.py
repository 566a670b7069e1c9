"""The physical plan: stages, the fragments that run them, and the job graph of a set of queries."""
