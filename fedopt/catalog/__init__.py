"""The tables that queries can name, and the source that each one reads."""
