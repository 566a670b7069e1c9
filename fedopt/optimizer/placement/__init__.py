"""Assigns each stage of a plan to an engine and a site, by cost."""
