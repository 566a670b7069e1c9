"""DuckDB as an engine: fragments as SQL, and the migration (MIG) operators that run them on streams."""
