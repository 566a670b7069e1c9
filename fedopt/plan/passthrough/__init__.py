"""Analyses of the SQL of a passthrough query, based on DuckDB's logical plan for it."""
