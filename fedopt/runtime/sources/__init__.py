"""Reads sources, and assigns timestamps and watermarks to their rows."""
