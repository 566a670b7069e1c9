"""Sinks, which write query results to files, databases, topics and callbacks."""
