"""Multi-query optimization: shares work between queries."""
