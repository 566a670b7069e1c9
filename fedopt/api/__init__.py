"""The public Python API: validates the user's arguments, and hands them to the planner and the runtime."""
