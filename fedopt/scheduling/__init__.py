"""Chooses which query runs next, after Sharaf et al. (VLDB 2006). Nothing here reads a clock or a plan."""
