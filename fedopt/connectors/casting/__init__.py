"""Checked conversion of input values to their declared types."""
