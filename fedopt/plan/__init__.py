"""The plan of a query: immutable nodes over typed columns, and how each node relates to event time."""
