"""Utilities that depend on nothing else in fedopt."""
