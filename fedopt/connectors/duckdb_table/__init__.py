"""The connector for tables in the user's DuckDB database."""
