"""The stored form of a run: its plan, operator state, source positions and sink state."""
