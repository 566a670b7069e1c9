"""The data structures of operator state, for both engines: flat arrays, hash tables and rows by key."""
