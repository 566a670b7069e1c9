"""Tails files as `tail -F` does, across log rotation and restarts."""
