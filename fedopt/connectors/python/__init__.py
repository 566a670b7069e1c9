"""Sources over Python objects: tables, data frames, iterators and pushed rows."""
